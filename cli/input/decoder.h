#ifndef TOWLINE_CLI_INPUT_DECODER_H_
#define TOWLINE_CLI_INPUT_DECODER_H_

#include <iconv.h>

#include <memory>
#include <string>
#include <type_traits>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace towline::cli {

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

}  // namespace towline::cli

#endif  // TOWLINE_CLI_INPUT_DECODER_H_
