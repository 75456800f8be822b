#include "common/decoder.h"

#include <array>
#include <cerrno>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline {

bool HasUtf16Mark(absl::string_view bytes) {
  return absl::StartsWith(bytes, kLittleEndianMark) || absl::StartsWith(bytes, kBigEndianMark);
}

absl::StatusOr<std::string> DecodeIfUtf16(std::string bytes) {
  if (!HasUtf16Mark(bytes)) return bytes;
  TOWLINE_ASSIGN_OR_RETURN(Decoder decoder, Decoder::Create("UTF-16"));
  std::string text;
  if (decoder.Add(bytes, text) && decoder.Finish(text)) return text;
  return absl::InvalidArgumentError("it is not valid UTF-16; save it as UTF-8");
}

absl::StatusOr<Decoder> Decoder::Create(const std::string& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(converter) != -1) return Decoder(converter);
  return absl::InvalidArgumentError(absl::StrCat("this machine cannot read the encoding `",
                                                 encoding,
                                                 "`; `iconv -l` lists those that it can"));
}

bool Decoder::Add(absl::string_view piece, std::string& text) {
  absl::StrAppend(&undecoded_, piece);
  char* bytes = undecoded_.data();
  size_t left = undecoded_.size();
  const int error = Convert(&bytes, &left, text);
  undecoded_.erase(0, undecoded_.size() - left);
  return error == 0 || error == EINVAL;  // EINVAL: the rest of a character is yet to come.
}

bool Decoder::Finish(std::string& text) {
  return undecoded_.empty() && Convert(nullptr, nullptr, text) == 0;
}

int Decoder::Convert(char** bytes, size_t* size, std::string& text) {
  std::array<char, 16 * kKiB> buffer;
  int error = E2BIG;
  while (error == E2BIG) {
    char* end = buffer.data();
    size_t room = buffer.size();
    error = iconv(converter_.get(), bytes, size, &end, &room) == SIZE_MAX ? errno : 0;
    text.append(buffer.data(), end);
  }
  return error;
}

}  // namespace towline
