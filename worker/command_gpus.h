// Which GPUs a worker has, and which of them each command gets.

#ifndef TOWLINE_WORKER_COMMAND_GPUS_H_
#define TOWLINE_WORKER_COMMAND_GPUS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace towline {

inline constexpr char kGpuResource[] = "gpu";
inline constexpr char kGpuVariable[] = "CUDA_VISIBLE_DEVICES";

struct Gpus {
  // Distinct, as CUDA_VISIBLE_DEVICES names them: numbers or UUIDs.
  std::vector<std::string> ids;

  // Whether a command that holds no GPU sees none. Otherwise it sees what the worker does.
  bool exclusive = false;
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

}  // namespace towline

#endif  // TOWLINE_WORKER_COMMAND_GPUS_H_
