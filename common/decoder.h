#ifndef TOWLINE_COMMON_DECODER_H_
#define TOWLINE_COMMON_DECODER_H_

#include <iconv.h>

#include <memory>
#include <string>
#include <type_traits>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace towline {

inline constexpr absl::string_view kUtf8Mark = "\xEF\xBB\xBF";
inline constexpr absl::string_view kLittleEndianMark = "\xFF\xFE";
inline constexpr absl::string_view kBigEndianMark = "\xFE\xFF";

// Whether `bytes` begin with a byte-order mark of UTF-16, as PowerShell's files do.
bool HasUtf16Mark(absl::string_view bytes);

// Returns a whole file as UTF-8 if it has such a mark, and otherwise as it is. INVALID_ARGUMENT if
// what follows the mark is not UTF-16.
absl::StatusOr<std::string> DecodeIfUtf16(std::string bytes);

// Turns a stream in some encoding, cut anywhere into pieces, into UTF-8.
class Decoder {
 public:
  // `encoding` is a name that `iconv -l` lists. INVALID_ARGUMENT if this machine does not have it.
  static absl::StatusOr<Decoder> Create(const std::string& encoding);

  // Appends the characters that `piece` completes to `text`. Returns false, after appending those
  // before them, at bytes that are no character.
  [[nodiscard]] bool Add(absl::string_view piece, std::string& text);

  // Appends what has been held back. Returns false if the stream ends inside a character.
  [[nodiscard]] bool Finish(std::string& text);

 private:
  explicit Decoder(iconv_t converter) : converter_(converter, iconv_close) {}

  // Returns 0 or an errno.
  int Convert(char** bytes, size_t* size, std::string& text);

  std::unique_ptr<std::remove_pointer_t<iconv_t>, int (*)(iconv_t)> converter_;
  std::string undecoded_;
};

}  // namespace towline

#endif  // TOWLINE_COMMON_DECODER_H_
