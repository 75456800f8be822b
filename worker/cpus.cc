#include "worker/cpus.h"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace towline {
namespace {

using Words = std::vector<std::string>;

bool ListHasCpu(const std::string& list) {
  return absl::c_linear_search(Words(absl::StrSplit(list, ',')), "cpu");
}

// A hierarchy of control groups is version 2's single one, or version 1's for the CPU.
enum class Version { kOne, kTwo };

// Returns this process's group, from lines such as "3:cpu,cpuacct:/a/b" and "0::/a/b".
std::optional<std::string> FindGroup(const std::string& root, Version version) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const Words parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() == 3 && (version == Version::kTwo ? parts[0] == "0" : ListHasCpu(parts[1]))) {
      return parts[2];
    }
  }
  return std::nullopt;
}

// The list of mounts has octal escapes for spaces and backslashes, and systemd's names of groups
// have backslashes.
std::string UnescapeMountPath(const std::string& word) {
  std::string path;
  return absl::CUnescape(word, &path) ? path : word;
}

std::optional<uint32_t> ReadQuota(const std::filesystem::path& folder, Version version) {
  // No limit is spelled "max" or -1.
  int64_t quota_us = 0;
  int64_t period_us = 0;
  if (version == Version::kTwo) {
    std::ifstream(folder / "cpu.max") >> quota_us >> period_us;
  } else {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota_us;
    std::ifstream(folder / "cpu.cfs_period_us") >> period_us;
  }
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
  std::ifstream mounts(root + "/proc/self/mountinfo");
  // "ID PARENT DEVICE GROUP FOLDER OPTIONS... - TYPE SOURCE CONTROLLERS"
  for (std::string line; std::getline(mounts, line);) {
    const Words words = absl::StrSplit(line, ' ');
    if (words.size() < 10) continue;
    const std::string& type = words[words.size() - 3];
    if (type != "cgroup2" && !(type == "cgroup" && ListHasCpu(words.back()))) continue;
    const Version version = type == "cgroup2" ? Version::kTwo : Version::kOne;
    const std::optional<std::string> group = FindGroup(root, version);
    if (!group.has_value()) continue;

    // In a container only a subtree is mounted.
    absl::string_view below = *group;
    if (!absl::ConsumePrefix(&below, UnescapeMountPath(words[3]))) continue;
    std::filesystem::path folder = root + UnescapeMountPath(words[4]);
    Words steps = absl::StrSplit(below, '/', absl::SkipEmpty());
    steps.insert(steps.begin(), ".");
    for (const std::string& step : steps) {
      folder /= step;
      if (const std::optional<uint32_t> quota = ReadQuota(folder, version)) {
        tightest = std::min(*quota, tightest.value_or(*quota));
      }
    }
  }
  return tightest;
}

uint32_t UsableCpus() {
  return std::max(1U, std::min(AffinityCpus(), CgroupCpuQuota().value_or(UINT32_MAX)));
}

}  // namespace towline
