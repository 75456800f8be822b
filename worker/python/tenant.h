#ifndef TOWLINE_WORKER_PYTHON_TENANT_H_
#define TOWLINE_WORKER_PYTHON_TENANT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/client.h"
#include "worker/python/wire.h"

namespace towline::python {

// What a host keeps for one Executor, and the calls nested in its own. Thread-safe.
class Tenant {
 public:
  // It can outlive `client`.
  Tenant(const Context& context, Client& client);

  // Returns once the events are durable, so that they reach the Executor before a later result.
  void Publish(std::vector<Packet> events);

  // Begins to listen for the stored objects that the Executor drops, unless it does already.
  void ListenForFreed(Client& client, absl::Time deadline) ABSL_LOCKS_EXCLUDED(listening_mutex_);

  // The latest that it has heard of those, or null. It does not block.
  std::shared_ptr<const std::string> Freed() ABSL_LOCKS_EXCLUDED(listening_mutex_);

  // Cancels what a process has left. That otherwise lasts until its group expires.
  void Cancel(const std::vector<Bequest>& will) const;

  // Asks the coordinator.
  bool IsGone() const;

  // How many of its processes in a row have died before their first call.
  std::atomic<int> stillborn = 0;

 private:
  const std::string output_topic_;
  const std::string freed_topic_;
  const std::shared_ptr<client_internal::Backend> backend_;
  Publisher publisher_;

  absl::Mutex listening_mutex_;
  std::optional<Subscription<Packet>> subscription_ ABSL_GUARDED_BY(listening_mutex_);
  std::shared_ptr<const std::string> freed_ ABSL_GUARDED_BY(listening_mutex_);
};

}  // namespace towline::python

#endif  // TOWLINE_WORKER_PYTHON_TENANT_H_
