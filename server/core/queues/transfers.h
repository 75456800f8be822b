#ifndef TOWLINE_SERVER_CORE_QUEUES_TRANSFERS_H_
#define TOWLINE_SERVER_CORE_QUEUES_TRANSFERS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>

#include "absl/container/btree_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/base/context.h"
#include "server/core/base/open_call.h"
#include "server/core/queues/leases.h"
#include "server/core/queues/producers.h"
#include "server/core/queues/queue.h"
#include "server/core/queues/queue_table.h"
#include "server/core/tasks/group_table.h"
#include "server/core/tasks/task_tables.h"

namespace towline::core {

// All that brings items into queues, or ends a queue: Put, Ack and Exchange, the wait for room,
// the end of writers, dead letters, and deletion.
class Transfers {
 public:
  // What one Put of a call comes to. It points into the call.
  struct Load {
    uint64_t count() const { return request->items_size() - repeats; }

    const v1::PutRequest* request = nullptr;
    Queue* queue = nullptr;
    int repeats = 0;
    uint64_t bytes = 0;  // Of the others.
  };

  // The commit that the reply must wait for, or else the Put that has no room.
  using Outcome = std::variant<Commit, Load>;

  // Later than every call that waits.
  static constexpr uint64_t kLastInLine = UINT64_MAX;

  Transfers(Context& context, GroupTable& groups, Wakeups& wakeups, QueueTable& queues,
            Producers& producers, Leases& leases)
      : context_(context),
        groups_(groups),
        wakeups_(wakeups),
        queues_(queues),
        producers_(producers),
        leases_(leases) {}

  // Carries out a valid Put, Ack or Exchange wholly, or changes nothing. Calls that wait with an
  // earlier `ticket` go first.
  absl::StatusOr<Outcome> Try(const std::string& name_space, const v1::Call& call, uint64_t ticket,
                              v1::Reply& reply);

  // Returns a call that keeps trying, for one that found no room in `full`.
  absl::StatusOr<std::unique_ptr<OpenCall>> Block(CallKey key, const v1::Call& call, Queue& full);

  void Close(Queue& queue, const v1::CloseQueueRequest& request);
  void OnGeneratorEnded(const TaskNews::EndedGenerator& generator);
  void Delete(Queue& queue);

  // Does what a change to the queue has made possible.
  void Serve(Queue& queue);

  void OnPageLoaded();

 private:
  friend class BlockedTransfer;
  struct Plan;

  absl::StatusOr<Plan> MakePlan(const std::string& name_space, const v1::Call& call);
  absl::Status CheckProducer(const Queue& queue, const v1::PutRequest& put);
  void Apply(const Plan& plan, v1::ExchangeResponse& response);
  bool StillLacksRoom(const Load& load);
  void Discard(Queue& queue, const v1::CloseQueueRequest& request);
  void DropExcess(Queue& queue);
  void Finish(Queue& queue, const std::string& writer, const v1::Failure* failure);
  void BuryDoomed(Queue& queue);

  Context& context_;
  GroupTable& groups_;
  Wakeups& wakeups_;
  QueueTable& queues_;
  Producers& producers_;
  Leases& leases_;

  uint64_t tickets_ = 0;
  size_t blocked_bytes_ = 0;
  absl::btree_set<QueueId> loading_;  // Queues that wait for the page of a doomed item.
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_QUEUES_TRANSFERS_H_
