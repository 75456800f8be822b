// Conversions between protobuf's and Abseil's times.

#ifndef TOWLINE_COMMON_TIME_H_
#define TOWLINE_COMMON_TIME_H_

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "google/protobuf/duration.pb.h"
#include "google/protobuf/timestamp.pb.h"

namespace towline {

// What an infinite duration becomes on the wire: a century.
inline constexpr absl::Duration kLongestDuration = absl::Hours(100 * 365 * 24);

inline absl::Duration FromProto(const google::protobuf::Duration& duration) {
  return absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
}

inline absl::Time FromProto(const google::protobuf::Timestamp& time) {
  return absl::FromUnixSeconds(time.seconds()) + absl::Nanoseconds(time.nanos());
}

inline void ToProto(absl::Duration duration, google::protobuf::Duration* out) {
  constexpr int64_t kNanosPerSecond = 1'000'000'000;
  const int64_t nanos =
      absl::ToInt64Nanoseconds(std::clamp(duration, -kLongestDuration, kLongestDuration));
  out->set_seconds(nanos / kNanosPerSecond);
  out->set_nanos(static_cast<int32_t>(nanos % kNanosPerSecond));
}

inline void ToProto(absl::Time time, google::protobuf::Timestamp* out) {
  const timespec parts = absl::ToTimespec(time);
  out->set_seconds(parts.tv_sec);
  out->set_nanos(static_cast<int32_t>(parts.tv_nsec));
}

// For messages: "2026-03-01 12:30:05 UTC".
inline std::string FormatUtc(absl::Time time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", time, absl::UTCTimeZone());
}

}  // namespace towline

#endif  // TOWLINE_COMMON_TIME_H_
