#include "worker/yielder.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/backend.h"
#include "client/requests.h"
#include "client/session.h"
#include "common/limits.h"
#include "common/status.h"
#include "towline/v1/queue.pb.h"

namespace towline::internal {
namespace {

using client_internal::Backend;
using client_internal::Session;

// A wait that is longer than a round trip means a full queue, and is spent without a slot.
constexpr absl::Duration kLongestWaitWithSlot = absl::Milliseconds(20);

// Endless generators whose queue is never full would keep all others from starting. So after each
// turn a generator does without its slot for a round trip and a gap, in which another can take it.
constexpr absl::Duration kTurn = absl::Milliseconds(500);
constexpr absl::Duration kGapBetweenTurns = absl::Milliseconds(2);

// Between tries, while the coordinator has too many calls that wait for room.
constexpr absl::Duration kShortestPause = absl::Milliseconds(50);
constexpr absl::Duration kLongestPause = absl::Seconds(2);

// A blob that the coordinator has not taken yet is kept alive this often.
constexpr absl::Duration kKeepInterval = absl::Seconds(20);

// A number of items, and their size as a queue counts it.
struct Amount {
  void Add(uint64_t item_bytes) {
    ++items;
    bytes += item_bytes;
  }

  // Whether these items fit in `room`, and in one message.
  bool FitsIn(const Amount& room) const {
    return items <= room.items && bytes <= room.bytes &&
           (items == 1 || bytes + items * kBatchItemBytes <= kBatchBytes);
  }

  uint64_t items = 0;
  uint64_t bytes = 0;
};

uint64_t SizeOf(const Packet& item) { return item.ByteSizeLong() + item.blob().size_bytes(); }

class SessionYielder final : public Yielder {
 public:
  SessionYielder(Backend& backend, std::string queue, v1::TaskRef task, const std::stop_token& stop,
                 BlockHook set_blocked)
      : backend_(backend),
        queue_(std::move(queue)),
        task_(std::move(task)),
        set_blocked_(std::move(set_blocked)),
        on_stop_(stop, [this] { Stop(); }) {}

  ~SessionYielder() override { Stop(); }

  absl::Status Yield(Input& item) override {
    Packet& packet = item.packet();
    // A blob lasts only while the coordinator has a call that names it, so none may wait here.
    const bool large = packet.ByteSizeLong() > kMaxPacketBytes;
    if (large) TOWLINE_RETURN_IF_ERROR(Flush());
    const absl::Status prepared =
        PreparePacket(backend_, packet, kMaxPacketBytes, absl::InfiniteFuture());
    const bool turn_is_over = absl::Now() >= turn_end_;
    const std::optional<v1::BlobRef> blob = large ? std::optional(packet.blob()) : std::nullopt;
    {
      const Session::Lock lock(backend_.session);
      if (!prepared.ok() && error_.ok())
        bad_item_.Update(WithContext(prepared, "cannot yield an item"));
      TOWLINE_RETURN_IF_ERROR(error_);
      TOWLINE_RETURN_IF_ERROR(bad_item_);
      unaccepted_.Add(SizeOf(packet));
      unsent_.push_back(std::move(packet));
      Send();
      if (unaccepted_.FitsIn(room_) && !turn_is_over && !large) return absl::OkStatus();
    }
    return AwaitAccepted(turn_is_over, blob);
  }

  absl::Status Flush() override {
    TOWLINE_RETURN_IF_ERROR(AwaitAccepted(/*end_turn=*/false));
    return bad_item_;
  }

 private:
  // It is a stream only so that it can be hung up on.
  class Put final : public client_internal::Call {
   public:
    explicit Put(SessionYielder& owner) : Call(Kind::kStream), owner_(owner) {}

    v1::PutRequest& request() { return *message().mutable_put(); }

    Amount amount;

   private:
    bool OnReply(v1::Reply& reply, const client_internal::Envelope& /*envelope*/) override {
      owner_.OnAccepted(reply.put());
      return true;
    }

    void OnError(absl::Status status) override { owner_.OnRefused(status); }

    SessionYielder& owner_;
  };

  absl::Status AwaitAccepted(bool end_turn, const std::optional<v1::BlobRef>& blob = std::nullopt) {
    if (!end_turn) {
      std::optional<absl::Status> status = AwaitAcceptedUntil(absl::Now() + kLongestWaitWithSlot);
      if (status.has_value()) return *std::move(status);
    }
    set_blocked_(true);
    const absl::Duration stretch = blob.has_value() ? kKeepInterval : absl::InfiniteDuration();
    std::optional<absl::Status> status = AwaitAcceptedUntil(absl::Now() + stretch);
    while (!status.has_value() && blob.has_value()) {
      backend_.blobs.Keep(*blob, absl::Now() + kLongestPause).IgnoreError();  // The Put will tell.
      status = AwaitAcceptedUntil(absl::Now() + stretch);
    }
    if (end_turn) absl::SleepFor(kGapBetweenTurns);
    set_blocked_(false);
    turn_end_ = absl::Now() + kTurn;
    return status.value_or(absl::OkStatus());
  }

  // Returns nothing at the deadline.
  std::optional<absl::Status> AwaitAcceptedUntil(absl::Time deadline) {
    Session::Lock lock(backend_.session);
    while (error_.ok() && unaccepted_.items > 0) {
      if (absl::Now() >= deadline) return std::nullopt;
      Send();
      const bool paused = put_ == nullptr;
      const auto changed = [&] { return !error_.ok() || (!paused && put_ == nullptr); };
      absl::Status waited = lock.Await(answered_, changed,
                                       paused ? std::min(deadline, pause_end_) : deadline, "room");
      if (absl::IsCancelled(waited)) return waited;
    }
    return error_;
  }

  void Stop() {
    const Session::Lock lock(backend_.session);
    if (put_ != nullptr) backend_.session.Abandon(*put_);
    Fail(absl::CancelledError("the generator was told to stop"));
  }

  // The rest needs the session's lock.

  // Puts what there was room for, or else one item, unless a Put is open.
  void Send() {
    if (put_ != nullptr || unsent_.empty() || absl::Now() < pause_end_) return;
    put_ = std::make_shared<Put>(*this);
    v1::PutRequest& request = put_->request();
    request.set_queue(queue_);
    *request.mutable_task() = task_;
    request.set_first_sequence(accepted_ + 1);
    for (Amount more; !unsent_.empty(); unsent_.pop_front()) {
      more.Add(SizeOf(unsent_.front()));
      if (more.items > 1 && !more.FitsIn(room_)) break;
      put_->amount = more;
      MovePacket(unsent_.front(), *request.add_items());
    }
    backend_.session.Open(put_);
  }

  void OnAccepted(const v1::PutResponse& response) {
    const std::shared_ptr<Put> put = std::exchange(put_, nullptr);
    backend_.session.Abandon(*put);  // In case the reply did not say that it is the last.
    accepted_ += put->amount.items;
    unaccepted_.items -= put->amount.items;
    unaccepted_.bytes -= put->amount.bytes;
    room_ = {.items = response.room_items(), .bytes = response.room_bytes()};
    pause_ = absl::ZeroDuration();
    Send();
    if (put_ == nullptr) answered_.SignalAll();
  }

  void OnRefused(const absl::Status& status) {
    if (!absl::IsResourceExhausted(status)) {
      return Fail(WithContext(status, absl::StrCat("cannot yield to the queue `", queue_, "`")));
    }
    // One item always fits in the end.
    auto& items = *put_->request().mutable_items();
    for (; !items.empty(); items.RemoveLast()) MovePacket(*items.rbegin(), unsent_.emplace_front());
    put_ = nullptr;
    room_ = {};
    pause_ = std::clamp(2 * pause_, kShortestPause, kLongestPause);
    pause_end_ = absl::Now() + pause_;
    answered_.SignalAll();
  }

  void Fail(const absl::Status& status) {
    error_.Update(status);
    put_ = nullptr;
    unsent_.clear();
    answered_.SignalAll();
  }

  Backend& backend_;
  const std::string queue_;
  const v1::TaskRef task_;
  const BlockHook set_blocked_;

  // For the handler's thread.
  absl::Time turn_end_ = absl::Now() + kTurn;
  absl::Status bad_item_;  // The items before it are still put.

  // The session's lock guards these.
  std::shared_ptr<Put> put_;
  std::deque<Packet> unsent_;
  Amount unaccepted_;  // Those of `put_` and `unsent_`.
  Amount room_;
  uint64_t accepted_ = 0;
  absl::Duration pause_;
  absl::Time pause_end_ = absl::InfinitePast();
  absl::Status error_;
  absl::CondVar answered_;  // No Put is open any more.

  // Last, since it may run at once.
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace

std::unique_ptr<Yielder> Yielder::Create(Client& client, std::string queue, v1::TaskRef task,
                                         const std::stop_token& stop, BlockHook set_blocked) {
  return std::make_unique<SessionYielder>(*client_internal::BackendOf(client), std::move(queue),
                                          std::move(task), stop, std::move(set_blocked));
}

}  // namespace towline::internal
