#ifndef TOWLINE_SERVER_CORE_QUEUES_LEASES_H_
#define TOWLINE_SERVER_CORE_QUEUES_LEASES_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/base/context.h"
#include "server/core/base/open_call.h"
#include "server/core/queues/queue.h"
#include "server/core/queues/queue_table.h"

namespace towline::core {

inline Range RangeOf(const v1::ItemRange& range) {
  return {range.first(), range.first() + range.count()};
}

void Describe(const Queue& queue, v1::QueueInfo& info);

// The consumers of queues: Get, Hold, and what becomes of their leases. None of it is stored but
// the losses. Items are leased only when a Get's session can send them, so a stalled one gets none.
class Leases {
 public:
  Leases(Context& context, Wakeups& wakeups, QueueTable& queues)
      : context_(context), wakeups_(wakeups), queues_(queues) {}

  // The requests must be valid.
  absl::StatusOr<std::unique_ptr<OpenCall>> Get(CallKey key, Queue& queue,
                                                const v1::GetRequest& request);
  absl::StatusOr<std::unique_ptr<OpenCall>> Hold(CallKey key, bool in_session, Queue& queue,
                                                 const v1::HoldRequest& request);
  void Ack(Queue& queue, const v1::AckRequest& request, v1::AckResponse& response);

  // Wakes the Gets that a change to the queue has news for, and forgets consumers that are done.
  void Serve(Queue& queue);

  // Ends every Get and Hold with `status`.
  void Dismiss(Queue& queue, const absl::Status& status);

 private:
  class VisitCall;
  class GetCall;
  class HoldCall;

  absl::StatusOr<Consumer*> Admit(Queue& queue, const v1::Consumer& who);
  void Leave(Visit& visit);
  void Dismiss(Consumer& consumer, const absl::Status& for_gets, const absl::Status& for_hold);
  void Review(Queue& queue, Consumer& consumer);
  void Sleep(Visit& visit);
  void Wake(Visit& visit);

  Context& context_;
  Wakeups& wakeups_;
  QueueTable& queues_;
  uint64_t sleeps_ = 0;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_QUEUES_LEASES_H_
