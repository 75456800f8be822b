#include "common/text.h"

#include <cstdint>

#include <algorithm>
#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"

namespace towline {
namespace {

// Returns the length of the character that `text` begins with, or 0 if that is not UTF-8.
size_t CharacterBytes(absl::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (text.size() < length) return 0;
  uint32_t code = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    code = (code << 6U) | (byte & 0x3F);
  }
  const bool overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return overlong || surrogate || code > 0x10FFFF ? 0 : length;
}

}  // namespace

bool IsUtf8(absl::string_view text) {
  while (!text.empty()) {
    const size_t length = CharacterBytes(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

bool IsAsciiName(absl::string_view name, size_t max_bytes, absl::string_view punctuation) {
  const auto allowed = [punctuation](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(punctuation, c);
  };
  return !name.empty() && name.size() <= max_bytes && std::ranges::all_of(name, allowed);
}

std::string ToUtf8(absl::string_view text, size_t max_bytes) {
  const absl::string_view ending =
      absl::string_view("...").substr(0, text.size() > max_bytes ? max_bytes : 0);
  std::string out;
  while (!text.empty()) {
    const size_t length = CharacterBytes(text);
    const absl::string_view character = length == 0 ? "?" : text.substr(0, length);
    if (out.size() + character.size() + ending.size() > max_bytes) break;
    out.append(character.data(), character.size());
    text.remove_prefix(character.size());
  }
  return out.append(ending.data(), ending.size());
}

std::string RandomId() {
  absl::BitGen random;
  return absl::StrFormat("%016x%016x", absl::Uniform<uint64_t>(random),
                         absl::Uniform<uint64_t>(random));
}

}  // namespace towline
