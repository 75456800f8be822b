#ifndef TOWLINE_WORKER_MACHINE_CPUS_H_
#define TOWLINE_WORKER_MACHINE_CPUS_H_

#include <cstdint>
#include <optional>
#include <string>

namespace towline {

// Returns how many CPUs this process may keep busy, at least 1: those of its affinity mask, or its
// CPU quota if that is less.
uint32_t UsableCpus();

// Returns the tightest CPU quota of this process's control groups (v1 or v2) and their ancestors,
// rounded up to whole CPUs. `root` is put before every path that is read.
std::optional<uint32_t> CgroupCpuQuota(const std::string& root = "");

}  // namespace towline

#endif  // TOWLINE_WORKER_MACHINE_CPUS_H_
