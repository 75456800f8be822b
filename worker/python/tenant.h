#ifndef TOWLINE_WORKER_PYTHON_TENANT_H_
#define TOWLINE_WORKER_PYTHON_TENANT_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "client/client.h"
#include "worker/machine/spool.h"

namespace towline::python {

// What a host keeps for one Executor, which is one group of tasks. Thread-safe.
class Tenant {
 public:
  // It can outlive `client`.
  Tenant(uint64_t group_id, Client& client);

  // Returns a stored object, which is downloaded once.
  absl::StatusOr<std::shared_ptr<const internal::Spool>> Fetch(uint64_t number,
                                                               const v1::BlobRef& blob)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Drops the objects whose bits are set.
  void Free(absl::string_view bits) ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns once the events are durable, so that they reach the Executor before a later result.
  void Publish(std::vector<Packet> events);

  // Asks the coordinator.
  bool IsGone() const;

  // How many of its processes in a row have died before their first call.
  std::atomic<int> stillborn = 0;

 private:
  const std::string topic_;
  const std::shared_ptr<client_internal::Backend> backend_;
  Publisher publisher_;

  absl::Mutex download_ ABSL_ACQUIRED_BEFORE(mutex_);
  absl::Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<const internal::Spool>> objects_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace towline::python

#endif  // TOWLINE_WORKER_PYTHON_TENANT_H_
