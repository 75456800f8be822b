// Checks of single fields, of which those of whole requests are made. `field` is the name that an
// error gives.

#ifndef TOWLINE_SERVER_CORE_VALIDATE_FIELDS_H_
#define TOWLINE_SERVER_CORE_VALIDATE_FIELDS_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "common/time.h"
#include "server/core/validate/validate.h"

namespace towline::core {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

inline absl::Status AtMost(absl::string_view what, size_t amount, size_t limit,
                           absl::string_view unit) {
  return amount > limit ? OverLimit(what, amount, limit, unit) : absl::OkStatus();
}

// Up to kMaxNameBytes of UTF-8, without control characters.
absl::Status ValidateText(absl::string_view text, absl::string_view field);

// Such text, but not empty.
absl::Status ValidateName(absl::string_view name, absl::string_view field);

// `punctuation` is what the name may have beside letters and digits.
absl::Status ValidateAsciiName(absl::string_view name, absl::string_view field,
                               absl::string_view punctuation);

absl::Status ValidateQueueName(absl::string_view name);

absl::Status ValidateDuration(const google::protobuf::Duration& duration, absl::string_view field,
                              absl::Duration longest = kLongestDuration);

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_VALIDATE_FIELDS_H_
