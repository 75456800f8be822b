#include "server/core/validate/fields.h"

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::core {

absl::Status ValidateText(absl::string_view text, absl::string_view field) {
  TOWLINE_RETURN_IF_ERROR(AtMost(field, text.size(), kMaxNameBytes, "bytes"));
  if (!IsUtf8(text) || absl::c_any_of(text, absl::ascii_iscntrl)) {
    return Invalid(field, " must be UTF-8 without control characters");
  }
  return absl::OkStatus();
}

absl::Status ValidateName(absl::string_view name, absl::string_view field) {
  return name.empty() ? Invalid(field, " is empty") : ValidateText(name, field);
}

absl::Status ValidateAsciiName(absl::string_view name, absl::string_view field,
                               absl::string_view punctuation) {
  TOWLINE_RETURN_IF_ERROR(ValidateName(name, field));
  if (IsAsciiName(name, kMaxNameBytes, punctuation)) return absl::OkStatus();
  return Invalid(field, " `", name, "` may have only ASCII letters, digits and characters of \"",
                 punctuation, "\"");
}

absl::Status ValidateQueueName(absl::string_view name) {
  return ValidateAsciiName(name, "the queue's name", kNamePunctuation);
}

absl::Status ValidateDuration(const google::protobuf::Duration& duration, absl::string_view field,
                              absl::Duration longest) {
  if (duration.seconds() < 0 || duration.nanos() < 0) return Invalid(field, " is negative");
  if (FromProto(duration) > longest) {
    return Invalid(field, " is longer than ", absl::FormatDuration(longest));
  }
  return absl::OkStatus();
}

}  // namespace towline::core
