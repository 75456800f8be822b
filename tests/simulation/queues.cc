#include "tests/simulation/queues.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/time.h"
#include "tests/simulation/workload.h"

namespace towline::simulation {
namespace {

using Code = absl::StatusCode;
using Ranges = google::protobuf::RepeatedPtrField<v1::ItemRange>;

constexpr char kIn[] = "in";
constexpr char kOut[] = "out";
constexpr char kDead[] = "in.dead";
constexpr uint32_t kMostPerCall = 4;

Code CodeOf(const v1::Reply& reply) { return static_cast<Code>(reply.refusal().code()); }

v1::Call CloseCall(const std::string& queue, const std::string& writer) {
  v1::Call call;
  call.mutable_close_queue()->set_queue(queue);
  call.mutable_close_queue()->set_writer(writer);
  return call;
}

}  // namespace

// A program that makes one call at a time, and is started again from the top when it crashes.
class Queues::Process {
 public:
  Process(Queues& queues, std::string name)
      : queues_(queues), world_(queues.world_), random_(world_.random()), name_(std::move(name)) {
    Restart(absl::ZeroDuration());
  }
  virtual ~Process() = default;

 protected:
  virtual void Run() = 0;

  // Goes on with `next` after a while, unless it crashes first.
  void Then(const std::function<void()>& next, bool dies = false) {
    world_.After(random_.UpTo(world_.mix().task_time), lifetime_, [this, next, dies] {
      if (!dies && !world_.Fault(world_.mix().client_crash)) return next();
      Restart(dies ? absl::Milliseconds(random_.OneOf({1, 40'000})) : world_.Outage());
    });
  }

  // Makes a call, which only `tolerated` may refuse, and now and then crashes while it is open.
  void Ask(const v1::Call& call, const Session::OnReply& next, Code tolerated = Code::kOk) {
    session_->Call(call, [this, call, next, tolerated](const v1::Reply& reply) {
      // A blob can lapse before its Put arrives.
      if (reply.refusal().message().find("names a blob") != std::string::npos) {
        return Ask(call, next, tolerated);
      }
      world_.Audit(!reply.has_refusal() || CodeOf(reply) == tolerated,
                   "a sound call on a queue is accepted", reply.refusal().message());
      next(reply);
    });
    Then([] {});
  }

  // Ends for good, once it has finished as a writer of `queue`.
  void Finish(const std::string& queue) {
    Ask(CloseCall(queue, name_), [this](const v1::Reply&) { Exit(); });
  }

  void Exit() {
    lifetime_ = {};
    world_.After(absl::ZeroDuration(), lifetime_, [this] { session_ = nullptr; });
  }

  Queues& queues_;
  World& world_;
  Random& random_;
  const std::string name_;
  std::unique_ptr<Session> session_;

 private:
  void Restart(absl::Duration delay) {
    lifetime_ = {};
    session_ = nullptr;
    world_.After(delay, lifetime_, [this] {
      session_ = std::make_unique<Session>(world_, queues_.coordinator_);
      Run();
    });
  }

  Lifetime lifetime_;
};

// Puts the same items in every run, cut into other batches.
class Queues::Producer final : public Process {
 public:
  Producer(Queues& queues, char letter) : Process(queues, std::string(1, letter)) {
    for (int i = random_.Between(1, 3 * world_.mix().tasks_per_submit); i > 0; --i) {
      const std::string tag = absl::StrFormat("%c%03d", letter, packets_.size());
      packets_.push_back(DrawPacket(random_, world_.mix(), tag, kMaxPacketBytes));
      queues_.items_[tag].poison = random_.Chance(world_.mix().deadly);
    }
  }

 private:
  void Run() override { Put(0, 1); }

  void Put(size_t first, uint64_t room) {
    if (first == packets_.size()) return Finish(kIn);
    const size_t end = std::min<size_t>(
        packets_.size(), first + std::clamp<uint64_t>(room, 1, random_.Between(1, kMostPerCall)));
    v1::Call call;
    v1::PutRequest& put = *call.mutable_put();
    put.set_queue(kIn);
    put.set_producer(name_);
    put.set_first_sequence(first + 1);
    for (size_t i = first; i < end; ++i) *put.add_items() = packets_[i];
    if (random_.Chance(0.3)) ToProto(random_.UpTo(absl::Seconds(1)), put.mutable_wait());
    const auto on_reply = [this, first, end](const v1::Reply& reply) {
      world_.Reach(Situation::kPutRepeated, reply.put().repeats() > 0);
      world_.Reach(Situation::kQueueFull, reply.has_refusal());
      Then([=, this] { Put(reply.has_refusal() ? first : end, reply.put().room_items()); });
    };
    Ask(call, on_reply, Code::kDeadlineExceeded);
  }

  std::vector<v1::Packet> packets_;
};

// Gets a few items at a time. With `holds` it does as the SDKs, and otherwise as a stock client.
class Queues::Consumer : public Process {
 public:
  Consumer(Queues& queues, std::string name, std::string queue, bool holds)
      : Process(queues, std::move(name)), queue_(std::move(queue)), holds_(holds) {}

 protected:
  virtual void OnItems(const v1::GetResponse& response) = 0;
  virtual void OnEnd() = 0;

  void Get() {
    SetHeld({});
    v1::Call call;
    v1::GetRequest& get = *call.mutable_get();
    get.set_queue(queue_);
    *get.mutable_consumer() = who_;
    get.set_max_items(
        std::min<uint64_t>(random_.Between(1, kMostPerCall), queues_.options_.max_items()));
    if (random_.Chance(0.2)) ToProto(random_.UpTo(absl::Seconds(20)), get.mutable_wait());
    Ask(call, [this, most = get.max_items()](const v1::Reply& reply) {
      const v1::GetResponse& response = reply.get();
      if (response.ended()) return OnEnd();
      if (response.batches().empty()) return Then([this] { Get(); });
      Ranges held;
      uint32_t count = 0;
      for (const v1::ItemBatch& batch : response.batches()) {
        held.Add()->set_first(batch.first_number());
        held.rbegin()->set_count(batch.items_size());
        count += batch.items_size();
        world_.Reach(Situation::kRedelivered, batch.losses() > 0);
      }
      world_.Audit(count <= (response.batches(0).suspect() ? 1 : most),
                   "a Get has no more than was asked for, and a suspect alone", count);
      SetHeld(held);
      OnItems(response);
    });
  }

  v1::AckRequest AckOfHeld() const {
    v1::AckRequest ack;
    ack.set_queue(queue_);
    *ack.mutable_consumer() = who_;
    *ack.mutable_items() = held_;
    return ack;
  }

  const std::string queue_;
  const bool holds_;
  v1::Consumer who_;

 private:
  void Run() override {
    ToProto(absl::Seconds(random_.OneOf({1, 30})), who_.mutable_lease());
    if (holds_) {
      who_.set_name(name_);
      who_.set_incarnation(random_.Next());
      v1::Call call;
      call.mutable_hold()->set_queue(queue_);
      *call.mutable_hold()->mutable_consumer() = who_;
      hold_ = session_->Call(call, [this](const v1::Reply& reply) {
        world_.Audit(reply.has_hold(), "a sound Hold goes on", reply.refusal().message());
      });
    }
    Get();
  }

  void SetHeld(const Ranges& held) {
    held_ = held;
    if (holds_) *session_->CallToRepeat(hold_).mutable_hold()->mutable_items() = held;
  }

  uint64_t hold_ = 0;
  Ranges held_;
};

class Queues::Stage final : public Consumer {
 public:
  Stage(Queues& queues, std::string name, bool holds)
      : Consumer(queues, std::move(name), kIn, holds) {}

 private:
  void OnItems(const v1::GetResponse& response) override {
    v1::Call call;
    *call.mutable_exchange()->add_acks() = AckOfHeld();
    v1::PutRequest& put = *call.mutable_exchange()->add_puts();
    put.set_queue(kOut);
    put.set_producer(name_);
    put.set_first_sequence(sequence_ + 1);
    bool dies = false;
    for (const v1::ItemBatch& batch : response.batches()) {
      for (const v1::Packet& item : batch.items()) {
        dies = dies || queues_.items_.at(item.type()).poison;
        *put.add_items() = item;
      }
    }
    sequence_ += put.items_size();
    Then([this, call] { Ask(call, [this](const v1::Reply& r) { OnSettled(r); }, Code::kAborted); },
         dies);
  }

  void OnSettled(const v1::Reply& reply) {
    world_.Reach(Situation::kExchangeAborted, reply.has_refusal());
    if (!reply.has_refusal() || !holds_) return Get();
    v1::Call call;
    v1::AckRequest& ack = *call.mutable_ack() = AckOfHeld();
    ack.mutable_returned()->Swap(ack.mutable_items());
    Ask(call, [this](const v1::Reply&) { Get(); });
  }

  void OnEnd() override { Finish(kOut); }

  // It goes on across crashes, as if each run had a producer's name of its own.
  uint64_t sequence_ = 0;
};

class Queues::Sink final : public Consumer {
 public:
  Sink(Queues& queues, std::string queue) : Consumer(queues, "sink", std::move(queue), true) {}

 private:
  void OnItems(const v1::GetResponse& response) override {
    std::vector<uint64_t> numbers;
    for (const v1::ItemBatch& batch : response.batches()) {
      for (int i = 0; i < batch.items_size(); ++i) {
        const uint64_t number = numbers.emplace_back(batch.first_number() + i);
        world_.Audit(!acknowledged_.contains(number), "an acknowledged item is gone", number);
        queues_.OnCameOut(queue_, number, batch.items(i));
      }
    }
    v1::Call call;
    *call.mutable_ack() = AckOfHeld();
    Then([this, call, numbers] {
      Ask(call, [this, numbers](const v1::Reply&) {
        acknowledged_.insert(numbers.begin(), numbers.end());
        if (queue_ == kOut) AuditBound();
        Get();
      });
    });
  }

  void AuditBound() {
    v1::Call call;
    call.mutable_get_queue()->set_queue(kOut);
    const auto audit = [this](const v1::Reply& reply) {
      const v1::QueueInfo& info = reply.get_queue().queue();
      world_.Reach(Situation::kExchangeBlocked, info.blocked_puts() > 0);
      world_.Audit(info.waiting() + info.leased() <= queues_.options_.max_items() + kMostPerCall,
                   "a queue keeps its bound", info.ShortDebugString());
    };
    Ask(call, audit);
  }

  void OnEnd() override {
    Exit();
    queues_.OnSinkDone(queue_);
  }

  std::set<uint64_t> acknowledged_;
};

Queues::Queues(World& world, Coordinator& coordinator)
    : world_(world), coordinator_(coordinator), janitor_(world, coordinator) {
  if (world.mix().stages == 0) return;
  Random& random = world.random();
  done_ = false;
  producer_count_ = random.Between(1, 2);
  options_.set_max_items(random.OneOf({1, 2, 5, 1000}));
  options_.set_max_bytes(UINT64_MAX);
  options_.set_max_losses(random.OneOf({1, 2, 3, 5}));
  const auto open = [this](const std::string& name, int writers, Session::OnReply next) {
    v1::Call call;
    call.mutable_open_queue()->set_queue(name);
    v1::QueueOptions& options = *call.mutable_open_queue()->mutable_options() = options_;
    options.set_writers(writers);
    // Nothing kills the sink but faults, which the audit cannot tell from its own losses.
    if (name != kIn) options.set_max_losses(100);
    if (name == kDead) options.set_max_items(1000);
    janitor_.Call(call, std::move(next));
  };
  open(kDead, 0, [](const v1::Reply&) {});
  open(kIn, producer_count_, [](const v1::Reply&) {});
  open(kOut, world.mix().stages, [this](const v1::Reply&) { Start(); });
}

Queues::~Queues() = default;

void Queues::Start() {
  for (int i = 0; i < producer_count_; ++i) producers_.emplace_back(*this, 'a' + i);
  for (int i = 0; i < world_.mix().stages; ++i) {
    const bool holds = world_.random().Chance(0.7);
    all_hold_ = all_hold_ && holds;
    stages_.emplace_back(*this, absl::StrCat("stage", i), holds);
  }
  sinks_.emplace_back(*this, kOut);
}

void Queues::OnCameOut(const std::string& queue, uint64_t number, const v1::Packet& packet) {
  const std::string& tag = packet.type();
  Item& item = items_.at(tag);
  const bool is_first = item.number == 0;
  world_.Audit(is_first || (item.queue == queue && item.number == number),
               "an item comes out only once", tag);
  world_.Audit(!packet.has_blob() || coordinator_.store().blobs.contains(packet.blob().sha256()),
               "the blob of a leased item is kept", tag);
  item.queue = queue;
  item.number = number;
  if (queue == kDead) {
    world_.Reach(Situation::kDeadLetter);
    world_.Audit(item.poison || world_.mix().faults > 0 || !all_hold_,
                 "an item that kills its consumers takes no other with it", tag);
  } else if (is_first && all_hold_ && stages_.size() == 1) {
    world_.Audit(std::exchange(latest_tags_[tag[0]], tag) < tag,
                 "one stage keeps each producer's order", tag);
  }
}

void Queues::OnSinkDone(const std::string& queue) {
  if (queue == kOut) {
    janitor_.Call(CloseCall(kDead, ""),
                  [this](const v1::Reply&) { sinks_.emplace_back(*this, kDead); });
    return;
  }
  for (const auto& [tag, item] : items_) world_.Audit(item.number != 0, "no item is lost", tag);
  done_ = true;
}

}  // namespace towline::simulation
