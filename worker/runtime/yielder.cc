#include "worker/runtime/yielder.h"

#include <cstdint>
#include <functional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/queue/remote.h"
#include "client/queue/store.h"
#include "common/status.h"

namespace towline::internal {
namespace {

// A wait that is longer than a round trip means a full queue, and is spent without a slot.
constexpr absl::Duration kLongestWaitWithSlot = absl::Milliseconds(20);

// Endless generators whose queue is never full would keep all others from starting. So after each
// turn a generator does without its slot for a round trip and a gap, in which another can take it.
constexpr absl::Duration kTurn = absl::Milliseconds(500);
constexpr absl::Duration kGapBetweenTurns = absl::Milliseconds(2);

class QueueYielder final : public Yielder {
 public:
  QueueYielder(Client& client, std::string queue, v1::TaskRef task, const std::stop_token& stop,
               BlockHook set_blocked)
      : queue_(std::move(queue)),
        stop_(stop),
        set_blocked_(std::move(set_blocked)),
        on_stop_(stop, [this] { waker_->Notify(); }) {
    const absl::StatusOr<Queue> attached = AttachQueue(client, queue_);
    error_ = attached.status();
    if (!error_.ok()) return;
    writer_ = attached->store()->NewWriter(
        {.outputs = {attached->store()}, .producer = {.task = std::move(task)}, .waker = waker_});
  }

  absl::Status Yield(Input& item) override {
    TOWLINE_RETURN_IF_ERROR(error_);
    queue_internal::Transaction put = {.puts = {{0, std::move(item.packet())}}};
    bad_item_.Update(WithContext(writer_->Check(put), "cannot yield an item"));
    TOWLINE_RETURN_IF_ERROR(bad_item_);
    TOWLINE_RETURN_IF_ERROR(Await([&] { return writer_->TryAdd(put); }));

    const bool end_turn = absl::Now() >= turn_end_;
    if (!end_turn && !writer_->overdrawn()) return absl::OkStatus();
    return Await([this] { return writer_->Flushed(); }, end_turn);
  }

  absl::Status Flush() override {
    TOWLINE_RETURN_IF_ERROR(Await([this] { return writer_->Flushed(); }));
    return bad_item_;
  }

 private:
  // A call of the writer, which returns whether it is done.
  using Try = absl::FunctionRef<absl::StatusOr<bool>()>;

  absl::Status Await(Try done, bool end_turn = false) {
    if (!end_turn && Repeat(done, absl::Now() + kLongestWaitWithSlot)) return error_;
    set_blocked_(true);
    Repeat(done, absl::InfiniteFuture());
    if (end_turn) absl::SleepFor(kGapBetweenTurns);
    set_blocked_(false);
    turn_end_ = absl::Now() + kTurn;
    return error_;
  }

  // Returns true once it is done or `error_` is set, and false at the deadline.
  bool Repeat(Try done, absl::Time deadline) {
    while (error_.ok()) {
      const uint64_t epoch = waker_->epoch();
      if (stop_.stop_requested()) {
        error_ = absl::CancelledError("the generator was told to stop");
      } else if (const absl::StatusOr<bool> outcome = done(); !outcome.ok()) {
        error_ =
            WithContext(outcome.status(), absl::StrCat("cannot yield to the queue `", queue_, "`"));
      } else if (*outcome) {
        return true;
      } else if (!waker_->Wait(epoch, deadline)) {
        return false;
      }
    }
    writer_.reset();
    return true;
  }

  const std::string queue_;
  const std::stop_token stop_;
  const BlockHook set_blocked_;
  const std::shared_ptr<queue_internal::Waker> waker_ = std::make_shared<queue_internal::Waker>();

  std::unique_ptr<queue_internal::Writer> writer_;  // Null after an error.
  absl::Status error_;
  absl::Status bad_item_;  // The items before it are still put.
  absl::Time turn_end_ = absl::Now() + kTurn;

  // Last, since it may run at once.
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace

std::unique_ptr<Yielder> Yielder::Create(Client& client, std::string queue, v1::TaskRef task,
                                         const std::stop_token& stop, BlockHook set_blocked) {
  return std::make_unique<QueueYielder>(client, std::move(queue), std::move(task), stop,
                                        std::move(set_blocked));
}

}  // namespace towline::internal
