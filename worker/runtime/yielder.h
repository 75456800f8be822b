#ifndef TOWLINE_WORKER_RUNTIME_YIELDER_H_
#define TOWLINE_WORKER_RUNTIME_YIELDER_H_

#include <memory>
#include <stop_token>
#include <string>

#include "absl/status/status.h"
#include "client/client.h"
#include "towline/v1/task.pb.h"

namespace towline::internal {

// Carries the items of one attempt of a generator into its queue, in order.
//
// The handler runs ahead only as far as the queue had room at the last answer. Unlike a Producer it
// gives up its slot only for a long wait, and now and then without one. For one thread at a time.
class Yielder {
 public:
  // `client` must outlive it. `set_blocked` gives up the attempt's slot, or waits for one. A
  // request on `stop` ends every wait.
  static std::unique_ptr<Yielder> Create(Client& client, std::string queue, v1::TaskRef task,
                                         const std::stop_token& stop, BlockHook set_blocked);

  // Hangs up on what is not accepted.
  virtual ~Yielder() = default;

  // See TaskContext::Yield. After an error, every call returns it.
  virtual absl::Status Yield(Input& item) = 0;

  // Waits until the queue has accepted every item.
  virtual absl::Status Flush() = 0;
};

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_RUNTIME_YIELDER_H_
