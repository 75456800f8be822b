#ifndef TOWLINE_CLIENT_PIPELINE_OUTFLOW_H_
#define TOWLINE_CLIENT_PIPELINE_OUTFLOW_H_

#include <cstddef>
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
// and those of a coordinator are acknowledged in the exchange that puts the output.
class Outflow {
 public:
  Outflow(Context& context, const std::vector<std::shared_ptr<queue_internal::Reader>>& readers);

  // For a pass with an output, and for one that failed. After an error nothing is staged.
  absl::Status StageOutput(const SharedPacket& output);
  absl::Status StageFailure(const Inputs& inputs, const absl::Status& error);

  absl::StatusOr<bool> Put();

  // Call AddAcks once, and then Commit until it is done.
  void AddAcks(const Pass& pass) {
    for (const Receipt& receipt : pass.receipts) {
      const Route& route = inputs_[receipt.input];
      if (route.lane == &remote_) {
        remote_.staged.AddAck(route.place, receipt.number);
      } else {
        AckLater(receipt);
      }
    }
  }
  absl::StatusOr<bool> Commit() {
    return remote_.staged.empty() ? true : Add(remote_, remote_.staged);
  }

  // Acknowledges an item with a later SendAcks.
  void AckLater(const Receipt& receipt) {
    const Route& route = inputs_[receipt.input];
    route.lane->acks.AddAck(route.place, receipt.number);
    ++unsent_acks_;
  }
  size_t unsent_acks() const { return unsent_acks_; }
  absl::StatusOr<bool> SendAcks();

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

  absl::Status PrepareStaged();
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
  size_t unsent_acks_ = 0;
  bool overtaken_ = false;
};

}  // namespace towline::pipeline::internal

#endif  // TOWLINE_CLIENT_PIPELINE_OUTFLOW_H_
