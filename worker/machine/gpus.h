// Which GPUs a worker has, and which of them each task gets.

#ifndef TOWLINE_WORKER_MACHINE_GPUS_H_
#define TOWLINE_WORKER_MACHINE_GPUS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"

namespace towline {

inline constexpr char kGpuResource[] = "gpu";
inline constexpr char kGpuVariable[] = "CUDA_VISIBLE_DEVICES";

struct Gpus {
  // Distinct, as CUDA_VISIBLE_DEVICES names them: numbers or UUIDs.
  std::vector<std::string> ids;

  // Whether a task that holds no GPU sees none. Otherwise it sees what the worker does.
  bool exclusive = false;

  // The user has listed them, and so means the numbers of nvidia-smi, which are not CUDA's own.
  bool in_bus_order = false;
};

// This process's CUDA_VISIBLE_DEVICES, if it is set.
std::optional<std::string> InheritedGpus();

// Decides which GPUs a worker hands out, and sets "gpu" in its `resources` if there are any. They
// are never outside `inherited`.
//
// `wanted` is a list such as "0,1", of members of `inherited` or else of places in it. If it is
// empty, they are the first `resources["gpu"]`, and without that entry all of `inherited`.
// INVALID_ARGUMENT if the three disagree.
absl::StatusOr<Gpus> ChooseGpus(absl::string_view wanted,
                                std::map<std::string, uint32_t>& resources,
                                const std::optional<std::string>& inherited = InheritedGpus());

// Hands out a worker's GPUs. Thread-safe.
class GpuPool {
 public:
  struct Share {
    std::vector<std::string> ids;
    std::map<std::string, std::string> variables;  // To set for the task's processes.
  };

  // The GPUs are free again when the last copy goes, which must be before the pool does.
  using Lease = std::shared_ptr<const Share>;

  explicit GpuPool(Gpus gpus);

  // Waits until `count` are free. The coordinator sees to that, but for a task that it has given up
  // and whose processes are still ending. CANCELLED on `stop`.
  absl::StatusOr<Lease> Take(uint32_t count, const std::stop_token& stop);

 private:
  Share ShareOf(std::vector<std::string> ids) const;

  const Gpus gpus_;

  absl::Mutex mutex_;
  std::vector<bool> taken_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace towline

#endif  // TOWLINE_WORKER_MACHINE_GPUS_H_
