// Making users' and peers' bytes safe to use as text.

#ifndef TOWLINE_COMMON_TEXT_H_
#define TOWLINE_COMMON_TEXT_H_

#include <cstddef>
#include <string>

#include "absl/strings/string_view.h"

namespace towline {

// What the name of a topic or a queue may have beside letters and digits.
inline constexpr absl::string_view kNamePunctuation = "._-/:";

bool IsUtf8(absl::string_view text);

// Whether `name` is 1 to `max_bytes` ASCII letters, digits and characters of `punctuation`.
bool IsAsciiName(absl::string_view name, size_t max_bytes, absl::string_view punctuation);

// Returns valid UTF-8 of at most `max_bytes`, as a protobuf string field needs it. A byte that is
// not UTF-8 becomes "?", and text that had to be cut ends with "...".
std::string ToUtf8(absl::string_view text, size_t max_bytes);

// Returns 32 random hexadecimal digits, for tokens and request ids. Not for secrets.
std::string RandomId();

}  // namespace towline

#endif  // TOWLINE_COMMON_TEXT_H_
