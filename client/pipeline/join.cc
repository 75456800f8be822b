#include "client/pipeline/join.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "common/time.h"

namespace towline::pipeline {
namespace {

// The first input whose front satisfies `condition`.
template <typename Condition>
std::optional<size_t> Find(const Fronts& fronts, Condition condition) {
  for (size_t i = 0; i < fronts.size(); ++i) {
    if (fronts.front(i) != nullptr && condition(*fronts.front(i))) return i;
  }
  return std::nullopt;
}

void TakeAll(Fronts& fronts) {
  for (size_t i = 0; i < fronts.size(); ++i) {
    if (fronts.front(i) != nullptr) fronts.Take(i);
  }
}

bool NoneIsAwaited(const Fronts& fronts) {
  for (size_t i = 0; i < fronts.size(); ++i) {
    if (fronts.front(i) == nullptr && !fronts.ended(i)) return false;
  }
  return true;
}

class Any final : public JoinPolicy {
 public:
  bool Ready(Fronts& /*fronts*/) const override { return true; }

  absl::Status Take(Fronts& fronts) const override {
    // Whatever shared a pass with a suspect would share its blame.
    if (const auto suspect = Find(fronts, [](const Item& item) { return item.suspect; })) {
      fronts.Take(*suspect);
    } else {
      TakeAll(fronts);
    }
    return absl::OkStatus();
  }
};

class Zip final : public JoinPolicy {
 public:
  bool Ready(Fronts& fronts) const override { return NoneIsAwaited(fronts); }

  absl::Status Take(Fronts& fronts) const override {
    absl::Status status;
    for (size_t i = 0; i < fronts.size() && status.ok(); ++i) {
      if (!fronts.ended(i)) continue;
      status = absl::OutOfRangeError(
          absl::StrCat("input `", fronts.name(i), "` has ended, so a packet has no partner"));
    }
    TakeAll(fronts);
    return status;
  }
};

class ByTimestamp final : public JoinPolicy {
 public:
  explicit ByTimestamp(absl::Duration tolerance) : tolerance_(absl::AbsDuration(tolerance)) {}

  bool Ready(Fronts& fronts) const override {
    if (Find(fronts, IsUndated).has_value()) return true;
    if (fronts.front(0) == nullptr && !fronts.ended(0)) return false;
    // Once the lead has ended, nothing can match any more.
    const absl::Time oldest =
        fronts.ended(0) ? absl::InfiniteFuture() : TimeOf(*fronts.front(0)) - tolerance_;
    for (size_t i = 1; i < fronts.size(); ++i) {
      while (fronts.front(i) != nullptr && TimeOf(*fronts.front(i)) < oldest) {
        if (IsUndated(*fronts.front(i))) return true;
        fronts.Drop(i);
      }
    }
    return !fronts.ended(0) && NoneIsAwaited(fronts);
  }

  absl::Status Take(Fronts& fronts) const override {
    if (const auto undated = Find(fronts, IsUndated)) {
      fronts.Take(*undated);
      return absl::InvalidArgumentError(absl::StrCat("a packet of input `", fronts.name(*undated),
                                                     "` has no timestamp to be joined by"));
    }
    const absl::Time newest = TimeOf(*fronts.front(0)) + tolerance_;
    for (size_t i = 0; i < fronts.size(); ++i) {
      if (fronts.front(i) != nullptr && TimeOf(*fronts.front(i)) <= newest) fronts.Take(i);
    }
    return absl::OkStatus();
  }

 private:
  static bool IsUndated(const Item& item) { return !item.packet->has_timestamp(); }

  static absl::Time TimeOf(const Item& item) {
    return IsUndated(item) ? absl::InfinitePast() : FromProto(item.packet->timestamp());
  }

  const absl::Duration tolerance_;
};

}  // namespace

std::shared_ptr<const JoinPolicy> JoinAny() { return std::make_shared<Any>(); }

std::shared_ptr<const JoinPolicy> JoinZip() { return std::make_shared<Zip>(); }

std::shared_ptr<const JoinPolicy> JoinByTimestamp(absl::Duration tolerance) {
  return std::make_shared<ByTimestamp>(tolerance);
}

}  // namespace towline::pipeline
