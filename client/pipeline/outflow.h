#ifndef TOWLINE_CLIENT_PIPELINE_OUTFLOW_H_
#define TOWLINE_CLIENT_PIPELINE_OUTFLOW_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/pipeline/context.h"
#include "client/pipeline/intake.h"
#include "client/queue/store.h"

namespace towline::pipeline::internal {

// A module's output side: it puts outputs and acknowledges inputs, and never waits for room. The
// calls that return false can be repeated when the waker is notified.
//
// A pass goes out as Stage, Put, its callbacks, and Commit. No input is acknowledged before that,
// and those of a coordinator are acknowledged in the exchange that puts the output. Those in memory
// stay until that exchange is applied.
class Outflow {
 public:
  Outflow(Context& context, const std::vector<std::shared_ptr<queue_internal::Reader>>& readers);

  // An error says that the output could never be put, and then nothing is staged.
  absl::Status StageOutput(const SharedPacket& output);

  // For a pass that failed.
  absl::Status StageFailure(const Inputs& inputs, const absl::Status& error);

  absl::StatusOr<bool> Put();

  // Call AddAcks once, and then Commit until it is done.
  void AddAcks(const Pass& pass) {
    for (const Receipt& receipt : pass.receipts) {
      const Route& route = inputs_[receipt.input];
      if (route.lane == &remote_) {
        remote_.staged.AddAck(route.place, receipt.number);
      } else if (remote_.writer == nullptr) {
        AckLater(receipt);
      } else {
        staged_receipts_.push_back(receipt);
      }
    }
  }
  absl::StatusOr<bool> Commit() { return remote_.writer == nullptr ? true : CommitRemote(); }

  // Acknowledges an item with a later SendAcks.
  void AckLater(const Receipt& receipt) {
    const Route& route = inputs_[receipt.input];
    route.lane->acks.AddAck(route.place, receipt.number);
    ++unsent_acks_;
  }
  size_t unsent_acks() const { return unsent_acks_ + debts_.size(); }
  absl::StatusOr<bool> SendAcks();

  // The part of SendAcks that is about inputs in memory. It works after an error too.
  absl::Status AckApplied();

  // Whether the queues have all that was committed or acknowledged.
  absl::StatusOr<bool> Flush();

  // Whether the last error was that another consumer had acknowledged an input first. Nothing from
  // that pass on has taken effect.
  bool overtaken() const { return overtaken_; }

 private:
  // The queues of one home.
  struct Lane {
    std::unique_ptr<queue_internal::Writer> writer;  // Null if there are none.
    bool has_inputs = false;
    uint64_t taken = 0;  // Transactions.
    queue_internal::Transaction staged;
    queue_internal::Transaction acks;
  };

  struct Route {
    Lane* lane;
    size_t place;
  };

  struct Sink {
    Queue queue;
    Route route;
    absl::Status lost;  // Why it takes no more.
  };

  // An input in memory, to be acknowledged once the coordinator has applied so many transactions.
  struct Debt {
    Receipt receipt;
    uint64_t transactions;
  };

  absl::StatusOr<bool> FitTogether(const std::deque<queue_internal::Transaction>& failures);
  absl::StatusOr<bool> CommitRemote();
  absl::StatusOr<bool> Add(Lane& lane, queue_internal::Transaction& transaction);
  absl::StatusOr<bool> RemoteFlushed();

  // Returns OK if the lane can go on without a sink that was the cause of `error`.
  absl::Status Recover(Lane& lane, const absl::Status& error);

  Context& context_;
  Lane memory_;
  Lane remote_;
  std::vector<Route> inputs_;
  std::vector<Sink> sinks_;
  std::optional<Route> failed_inputs_;
  std::optional<v1::QueueOptions> failed_inputs_options_;  // Once they were needed.
  // Failed inputs that go ahead, one by one.
  std::deque<queue_internal::Transaction> staged_apart_;
  std::vector<Receipt> staged_receipts_;
  std::deque<Debt> debts_;
  size_t unsent_acks_ = 0;
  bool overtaken_ = false;
};

}  // namespace towline::pipeline::internal

#endif  // TOWLINE_CLIENT_PIPELINE_OUTFLOW_H_
