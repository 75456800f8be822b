#ifndef TOWLINE_SERVER_RPC_LOOP_H_
#define TOWLINE_SERVER_RPC_LOOP_H_

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <functional>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/net/stream.h"

namespace towline {

// The coordinator's one thread of control: a completion queue, to which other threads can post.
class Loop {
 public:
  explicit Loop(std::unique_ptr<grpc::ServerCompletionQueue> queue);

  grpc::ServerCompletionQueue& queue() { return *queue_; }

  // Has the loop call `function`, unless it is shut down. Thread-safe.
  void Post(std::function<void()> function);

  // Makes Run return once the operations in flight have ended. No new one may be started.
  void Shutdown();

  // Each turn calls `begin_turn`, completes whatever has happened, and calls `end_turn`, which
  // returns how long the loop may sleep. The busier it is, the more a turn takes in at once.
  void Run(absl::FunctionRef<void(bool slept)> begin_turn,
           absl::FunctionRef<absl::Duration()> end_turn);

 private:
  void RunPosted();

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  Completion on_alarm_;

  absl::Mutex mutex_;
  grpc::Alarm alarm_ ABSL_GUARDED_BY(mutex_);  // Set while `posted_` is not empty.
  std::vector<std::function<void()>> posted_ ABSL_GUARDED_BY(mutex_);
  bool shut_down_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_RPC_LOOP_H_
