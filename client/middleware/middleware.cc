#include "client/middleware/middleware.h"

#include <glog/logging.h>

#include <atomic>
#include <cstddef>
#include <numeric>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"

namespace towline::middleware {
namespace {

// Runs all, last first, and returns the first error.
absl::Status Unwind(std::vector<Back>& backs) {
  absl::Status status;
  for (; !backs.empty(); backs.pop_back()) status.Update(backs.back().Run());
  return status;
}

// Calls `half` with each index at the same time, and waits for all.
absl::Status RunAtOnce(const std::vector<size_t>& indices, Context& context,
                       absl::FunctionRef<absl::Status(size_t)> half) {
  if (indices.empty()) return absl::OkStatus();
  std::atomic<bool> failed = false;
  const auto run = [&](size_t index) {
    const absl::Status status = half(index);
    if (status.ok()) return;
    failed = true;
    context.Fail(WithContext(
        status, absl::StrCat("step ", context.total_step(), ", parallel middleware ", index)));
  };
  std::vector<std::jthread> threads;
  threads.reserve(indices.size() - 1);
  for (size_t i = 1; i < indices.size(); ++i) threads.emplace_back(run, indices[i]);
  run(indices.front());
  threads.clear();
  return failed ? context.failure() : absl::OkStatus();
}

}  // namespace

absl::Status Halves::Resume() {
  handle_.resume();
  absl::Status status = std::exchange(handle_.promise().status, absl::OkStatus());
  if (!status.ok() || handle_.done()) Destroy();
  return status;
}

absl::Status Back::Run() {
  if (empty()) return absl::OkStatus();
  absl::Status status = halves_.Resume();
  if (!empty()) {
    halves_.Destroy();
    status = absl::FailedPreconditionError("it yielded twice, but a middleware has two halves");
  }
  function_.reset();
  return status;
}

void Back::RunDropped() {
  const absl::Status status = Run();
  LOG_IF(WARNING, !status.ok()) << "a back half that nobody waited for failed: " << status;
}

absl::StatusOr<Back> Middleware::Front(Context& context) const {
  Back back;
  TOWLINE_RETURN_IF_ERROR((*function_)(context, back.halves_));
  if (back.empty()) return back;
  back.function_ = function_;
  TOWLINE_RETURN_IF_ERROR(back.halves_.Resume());
  return back;
}

Middleware Serial(std::vector<Middleware> middlewares) {
  return [middlewares = std::move(middlewares)](Context& context) -> Halves {
    std::vector<Back> backs;
    absl::Status status;
    for (const Middleware& middleware : middlewares) {
      absl::StatusOr<Back> back = context.failed() ? context.failure() : Wrap(middleware, context);
      status = back.status();
      if (!status.ok()) break;
      if (!back->empty()) backs.push_back(*std::move(back));
    }
    if (status.ok() && !backs.empty()) co_yield {};
    status.Update(Unwind(backs));
    co_await status;
  };
}

Middleware Parallel(std::vector<Middleware> middlewares) {
  return [middlewares = std::move(middlewares)](Context& context) -> Halves {
    std::vector<Back> backs(middlewares.size());
    std::vector<size_t> indices(middlewares.size());
    std::iota(indices.begin(), indices.end(), 0);
    absl::Status status = RunAtOnce(indices, context, [&](size_t index) -> absl::Status {
      TOWLINE_ASSIGN_OR_RETURN(backs[index], Wrap(middlewares[index], context));
      return absl::OkStatus();
    });
    std::erase_if(indices, [&](size_t index) { return backs[index].empty(); });
    if (status.ok() && !indices.empty()) co_yield {};
    status.Update(RunAtOnce(indices, context, [&](size_t index) { return backs[index].Run(); }));
    co_await status;
  };
}

absl::StatusOr<v1::ContextChanges> RunDetached(const Middleware& middleware,
                                               const v1::ChainContext& context) {
  Context copy(context);
  TOWLINE_ASSIGN_OR_RETURN(Back back, Wrap(middleware, copy));
  TOWLINE_RETURN_IF_ERROR(back.Run());
  TOWLINE_RETURN_IF_ERROR(copy.failure());
  return copy.ChangesSince(context);
}

}  // namespace towline::middleware
