#ifndef TOWLINE_WORKER_HANDLER_H_
#define TOWLINE_WORKER_HANDLER_H_

#include <functional>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/codec.h"
#include "common/status.h"
#include "worker/task_context.h"

namespace towline {

// Runs one task, from TaskContext::input to TaskContext::output. An error fails the task.
using Handler = std::function<absl::Status(TaskContext&)>;

struct HandlerOptions {
  // Leave an input that is a blob where it is, for TaskContext::ReadInput, instead of loading it.
  bool stream_input = false;

  // Likewise leave a shared packet that is a blob, for Client::blobs().
  bool stream_shared = false;
};

namespace internal {

// See Worker::Handle.
template <typename In, typename Out, typename Function>
Handler TypedHandler(Function function) {
  constexpr bool kTakesContext = std::is_invocable_v<Function&, In, TaskContext&>;
  static_assert(kTakesContext || std::is_invocable_v<Function&, In>,
                "A handler takes (In) or (In, TaskContext&), with In by value or const reference.");

  return [function = std::move(function)](TaskContext& context) mutable -> absl::Status {
    absl::StatusOr<In> input = Codec<In>::Read(context.input());
    if (!input.ok()) return WithContext(input.status(), "bad input");
    absl::StatusOr<Out> output = [&]() -> absl::StatusOr<Out> {
      if constexpr (kTakesContext) {
        return function(*std::move(input), context);
      } else {
        return function(*std::move(input));
      }
    }();
    if (!output.ok()) return std::move(output).status();
    if constexpr (kTakesContext) context.output().Clear();
    Codec<Out>::Write(*std::move(output), context.output());
    return absl::OkStatus();
  };
}

}  // namespace internal
}  // namespace towline

#endif  // TOWLINE_WORKER_HANDLER_H_
