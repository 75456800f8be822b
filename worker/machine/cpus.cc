#include "worker/machine/cpus.h"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "worker/machine/cgroups.h"

namespace towline {
namespace {

std::optional<uint32_t> ReadQuota(const std::filesystem::path& folder) {
  // No limit is spelled "max" or -1. A folder has the file of version 2, or those of version 1.
  int64_t quota_us = 0;
  int64_t period_us = 0;
  std::ifstream(folder / "cpu.max") >> quota_us >> period_us;
  std::ifstream(folder / "cpu.cfs_quota_us") >> quota_us;
  std::ifstream(folder / "cpu.cfs_period_us") >> period_us;
  if (quota_us <= 0 || period_us <= 0) return std::nullopt;
  return static_cast<uint32_t>(std::min<int64_t>((quota_us - 1) / period_us + 1, UINT32_MAX));
}

uint32_t AffinityCpus() {
  std::vector<cpu_set_t> mask(8);  // 8,192 CPUs, which is as many as Linux supports.
  const size_t mask_bytes = mask.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, mask_bytes, mask.data()) != 0) {
    return std::thread::hardware_concurrency();
  }
  return static_cast<uint32_t>(CPU_COUNT_S(mask_bytes, mask.data()));
}

}  // namespace

std::optional<uint32_t> CgroupCpuQuota(const std::string& root) {
  std::optional<uint32_t> tightest;
  for (const std::filesystem::path& folder : internal::CgroupFolders("cpu", root)) {
    if (const std::optional<uint32_t> quota = ReadQuota(folder)) {
      tightest = std::min(*quota, tightest.value_or(*quota));
    }
  }
  return tightest;
}

uint32_t UsableCpus() {
  return std::max(1U, std::min(AffinityCpus(), CgroupCpuQuota().value_or(UINT32_MAX)));
}

}  // namespace towline
