#include "server/rpc/loop.h"

#include <grpc/support/time.h>

#include <chrono>
#include <utility>

namespace towline {
namespace {

// Ends a turn even if the queue never runs dry, so that nobody's answer is put off for long.
constexpr int kMaxCompletionsPerTurn = 256;

// A completion that was there already takes less.
constexpr std::chrono::microseconds kShortestSleep(10);

gpr_timespec DeadlineAfter(absl::Duration sleep) {
  if (sleep <= absl::ZeroDuration()) return gpr_inf_past(GPR_CLOCK_MONOTONIC);
  if (sleep == absl::InfiniteDuration()) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(absl::ToInt64Microseconds(sleep) + 1, GPR_TIMESPAN));
}

}  // namespace

Loop::Loop(std::unique_ptr<grpc::ServerCompletionQueue> queue)
    : queue_(std::move(queue)), on_alarm_([this](bool /*ok*/) { RunPosted(); }) {}

void Loop::Post(std::function<void()> function) {
  const absl::MutexLock lock(&mutex_);
  if (shut_down_) return;
  // A deadline of "now" would be rounded up to the next millisecond.
  if (posted_.empty()) alarm_.Set(queue_.get(), DeadlineAfter(absl::ZeroDuration()), &on_alarm_);
  posted_.push_back(std::move(function));
}

void Loop::RunPosted() {
  mutex_.Lock();
  const std::vector<std::function<void()>> functions = std::exchange(posted_, {});
  mutex_.Unlock();
  for (const std::function<void()>& function : functions) function();
}

void Loop::Shutdown() {
  const absl::MutexLock lock(&mutex_);
  shut_down_ = true;
  queue_->Shutdown();
}

void Loop::Run(absl::FunctionRef<void(bool slept)> begin_turn,
               absl::FunctionRef<absl::Duration()> end_turn) {
  using Queue = grpc::CompletionQueue;
  void* tag = nullptr;
  bool ok = false;
  for (absl::Duration sleep;; sleep = end_turn()) {
    const auto start = std::chrono::steady_clock::now();
    Queue::NextStatus next = queue_->AsyncNext(&tag, &ok, DeadlineAfter(sleep));
    begin_turn(/*slept=*/std::chrono::steady_clock::now() - start > kShortestSleep);
    for (int completions = 1; next == Queue::GOT_EVENT; ++completions) {
      (*static_cast<Completion*>(tag))(ok);
      if (completions == kMaxCompletionsPerTurn) break;
      next = queue_->AsyncNext(&tag, &ok, DeadlineAfter(absl::ZeroDuration()));
    }
    if (next == Queue::SHUTDOWN) return;
  }
}

}  // namespace towline
