#include "worker/machine/gpus.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/endpoint.h"
#include "common/status.h"

namespace towline {
namespace {

using Ids = std::vector<std::string>;

constexpr uint32_t kMaxGpus = 1024;
constexpr char kOrderVariable[] = "CUDA_DEVICE_ORDER";

// Returns the one spelling of a GPU's number or UUID, or "" if `text` is neither.
std::string ParseId(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (uint32_t number = 0; absl::SimpleAtoi(text, &number)) return absl::StrCat(number);
  return absl::StartsWith(text, "GPU-") || absl::StartsWith(text, "MIG-") ? std::string(text) : "";
}

// As CUDA does, this stops at what is no GPU, such as "-1".
Ids ParseVisible(absl::string_view list) {
  Ids ids;
  for (const absl::string_view text : absl::StrSplit(list, ',')) {
    const std::string id = ParseId(text);
    if (id.empty()) break;
    if (!absl::c_linear_search(ids, id)) ids.push_back(id);
  }
  return ids;
}

absl::StatusOr<Ids> ParseWanted(absl::string_view list, const std::optional<Ids>& visible) {
  Ids ids = ParseVisible(list);
  if (std::ssize(ids) != absl::c_count(list, ',') + 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("the GPUs `", list, "` are not distinct numbers or UUIDs, such as 0,1"));
  }
  const auto is_visible = [&](const std::string& id) {
    return absl::c_linear_search(*visible, id);
  };
  if (!visible.has_value() || absl::c_all_of(ids, is_visible)) return ids;
  for (std::string& id : ids) {
    size_t place = 0;
    if (!absl::SimpleAtoi(id, &place) || place >= visible->size()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the GPUs ", list, " are not among ", kGpuVariable, "=",
                       absl::StrJoin(*visible, ","), "; name some of those, or unset it"));
    }
    id = (*visible)[place];
  }
  return ids;
}

}  // namespace

std::optional<std::string> InheritedGpus() {
  const char* value = std::getenv(kGpuVariable);  // NOLINT(concurrency-mt-unsafe): none is set.
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

absl::StatusOr<Gpus> ChooseGpus(absl::string_view wanted,
                                std::map<std::string, uint32_t>& resources,
                                const std::optional<std::string>& inherited) {
  std::optional<Ids> visible;
  if (inherited.has_value()) visible = ParseVisible(*inherited);
  const auto declared = resources.find(kGpuResource);
  Gpus gpus = {visible.value_or(Ids()), !wanted.empty() || declared != resources.end()};
  if (!wanted.empty()) {
    TOWLINE_ASSIGN_OR_RETURN(gpus.ids, ParseWanted(wanted, visible));
    // An inherited list is in the order that CUDA has now.
    gpus.in_bus_order = !visible.has_value() && GetEnv(kOrderVariable).empty();
  } else if (declared != resources.end()) {
    while (!visible.has_value() && gpus.ids.size() < std::min(declared->second, kMaxGpus)) {
      gpus.ids.push_back(absl::StrCat(gpus.ids.size()));
    }
    gpus.ids.resize(std::min<size_t>(gpus.ids.size(), declared->second));
  }
  if (declared != resources.end() && declared->second != gpus.ids.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the resource gpu=", declared->second, " does not match the ", gpus.ids.size(), " in ",
        wanted.empty() ? kGpuVariable : "the list of GPUs", "; leave the resource out"));
  }
  if (!gpus.ids.empty()) resources[kGpuResource] = gpus.ids.size();
  return gpus;
}

GpuPool::GpuPool(Gpus gpus) : gpus_(std::move(gpus)), taken_(gpus_.ids.size()) {}

GpuPool::Share GpuPool::ShareOf(Ids ids) const {
  Share share = {.ids = std::move(ids)};
  if (gpus_.exclusive || !share.ids.empty()) {
    share.variables[kGpuVariable] = absl::StrJoin(share.ids, ",");
  }
  if (gpus_.in_bus_order) share.variables[kOrderVariable] = "PCI_BUS_ID";
  return share;
}

absl::StatusOr<GpuPool::Lease> GpuPool::Take(uint32_t count, const std::stop_token& stop) {
  // A worker that was given no list may have "gpu" as a resource like any other.
  if (count == 0 || gpus_.ids.empty()) return std::make_shared<const Share>(ShareOf({}));
  if (count > gpus_.ids.size()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the task needs ", count, " GPUs, and the worker has ", gpus_.ids.size()));
  }
  // Unlocking makes the mutex look at the condition again.
  const std::stop_callback wake(stop, [this] { const absl::MutexLock lock(&mutex_); });
  const auto ready = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return stop.stop_requested() || absl::c_count(taken_, false) >= count;
  };
  const absl::MutexLock lock(&mutex_, absl::Condition(&ready));
  if (stop.stop_requested()) return absl::CancelledError("stopped while waiting for a GPU");

  std::vector<size_t> places;
  Ids ids;
  for (size_t place = 0; places.size() < count; ++place) {
    if (taken_[place]) continue;
    taken_[place] = true;
    places.push_back(place);
    ids.push_back(gpus_.ids[place]);
  }
  return Lease(new Share(ShareOf(std::move(ids))), [this, places](const Share* share) {
    delete share;
    const absl::MutexLock release(&mutex_);
    for (const size_t place : places) taken_[place] = false;
  });
}

}  // namespace towline
