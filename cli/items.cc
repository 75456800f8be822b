#include "cli/items.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/sha256.h"
#include "common/status.h"

namespace towline::cli {
namespace {

constexpr absl::string_view kUtf8Mark = "\xEF\xBB\xBF";
constexpr absl::string_view kLittleEndianMark = "\xFF\xFE";
constexpr absl::string_view kBigEndianMark = "\xFE\xFF";

// iconv would load a module at run time, which a machine with only libc's core does not have.
void AppendUtf8(uint32_t code, std::string& out) {
  constexpr std::array<uint32_t, 4> kLeads = {0x00, 0xC0, 0xE0, 0xF0};
  uint32_t more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>(kLeads[more] | code >> (6 * more));
  while (more-- > 0) out += static_cast<char>(0x80 | ((code >> (6 * more)) & 0x3F));
}

bool IsHighSurrogate(uint32_t unit) { return (unit & 0xFC00) == 0xD800; }
bool IsLowSurrogate(uint32_t unit) { return (unit & 0xFC00) == 0xDC00; }

}  // namespace

absl::Status BadLine(uint64_t line, absl::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat("line ", line, " of the input ", problem));
}

std::string FromWindows1252(absl::string_view text) {
  // Where it differs from Latin-1, whose bytes are their own code points.
  constexpr std::u16string_view kFrom0x80 = u"€\x81‚ƒ„…†‡ˆ‰Š‹Œ\x8DŽ\x8F\x90‘’“”•–—˜™š›œ\x9DžŸ";
  static_assert(kFrom0x80.size() == 0x20);
  std::string out;
  for (const unsigned char byte : text) {
    AppendUtf8(byte >= 0x80 && byte < 0xA0 ? kFrom0x80[byte - 0x80] : byte, out);
  }
  return out;
}

ItemSplitter::ItemSplitter(Separator separator, Sink sink)
    : separator_(separator),
      sink_(std::move(sink)),
      encoding_(separator == Separator::kNul ? Encoding::kBytes : Encoding::kUnknown) {}

absl::Status ItemSplitter::Add(absl::string_view piece) {
  if (encoding_ == Encoding::kBytes) return Split(piece);
  absl::StrAppend(&undecoded_, piece);
  if (encoding_ == Encoding::kUnknown) {
    if (undecoded_.size() < kLittleEndianMark.size()) return absl::OkStatus();
    if (absl::StartsWith(undecoded_, kLittleEndianMark)) {
      encoding_ = Encoding::kUtf16Little;
    } else if (absl::StartsWith(undecoded_, kBigEndianMark)) {
      encoding_ = Encoding::kUtf16Big;
    } else {
      encoding_ = Encoding::kBytes;
      return Split(std::exchange(undecoded_, ""));
    }
  }
  return DecodeUtf16();
}

absl::Status ItemSplitter::Finish() {
  if (encoding_ == Encoding::kUnknown) {
    TOWLINE_RETURN_IF_ERROR(Split(undecoded_));
  } else if (!undecoded_.empty()) {
    return Error("ends in the middle of a UTF-16 character");
  }
  return item_.empty() ? absl::OkStatus() : EndItem();
}

absl::Status ItemSplitter::DecodeUtf16() {
  const size_t high_byte = encoding_ == Encoding::kUtf16Big ? 0 : 1;
  const auto unit_at = [&](size_t at) -> uint32_t {
    return static_cast<uint8_t>(undecoded_[at + high_byte]) << 8U |
           static_cast<uint8_t>(undecoded_[at + 1 - high_byte]);
  };
  std::string text;
  size_t at = 0;
  for (; at + 2 <= undecoded_.size(); at += 2) {
    uint32_t code = unit_at(at);
    if (IsHighSurrogate(code) && at + 4 > undecoded_.size()) break;
    if (IsHighSurrogate(code) && IsLowSurrogate(unit_at(at + 2))) {
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10U) + (unit_at(at) & 0x3FF);
    } else if (IsHighSurrogate(code) || IsLowSurrogate(code)) {
      TOWLINE_RETURN_IF_ERROR(Split(text));
      return Error("is not valid UTF-16");
    }
    AppendUtf8(code, text);
  }
  undecoded_.erase(0, at);
  return Split(text);
}

absl::Status ItemSplitter::Split(absl::string_view text) {
  const bool lines = separator_ != Separator::kNul;
  const auto ends_item = [lines](char c) {
    return c == '\0' || (lines && (c == '\n' || c == '\r'));
  };
  while (!text.empty()) {
    const auto length = static_cast<size_t>(std::ranges::find_if(text, ends_item) - text.begin());
    if (item_.size() + length > kMaxItemBytes) {
      return Error(absl::StrCat("is over the limit of ", kMaxItemBytes / kMiB, " MiB for an item"));
    }
    item_.append(text.data(), length);
    if (length == text.size()) break;

    const char end = text[length];
    text.remove_prefix(length + 1);
    if (lines && end == '\0') {
      return Error("has a NUL byte; use -0 if NUL separates the items, or save the file as UTF-8");
    }
    const bool second_half_of_crlf = after_cr_ && end == '\n' && item_.empty();
    after_cr_ = end == '\r';
    if (!second_half_of_crlf) TOWLINE_RETURN_IF_ERROR(EndItem());
  }
  return absl::OkStatus();
}

absl::Status ItemSplitter::EndItem() {
  ++number_;
  // Any line can have a mark, since files are joined with `cat`.
  if (separator_ != Separator::kNul && absl::StartsWith(item_, kUtf8Mark)) {
    item_.erase(0, kUtf8Mark.size());
  }
  if (separator_ == Separator::kLine && item_.empty()) return absl::OkStatus();
  return sink_(std::exchange(item_, ""));
}

absl::Status ItemSplitter::Error(absl::string_view problem) const {
  if (separator_ != Separator::kNul) return BadLine(number_, problem);
  return absl::InvalidArgumentError(absl::StrCat("item ", number_, " of the input ", problem));
}

absl::Status ReadStdin(const Latch& stop,
                       const std::function<absl::Status(absl::string_view)>& sink) {
  std::string buffer(64 * kKiB, '\0');
  while (stop.AwaitReadable(STDIN_FILENO)) {
    const ssize_t size = read(STDIN_FILENO, buffer.data(), buffer.size());
    if (size == 0) return absl::OkStatus();
    if (size > 0) {
      TOWLINE_RETURN_IF_ERROR(sink({buffer.data(), static_cast<size_t>(size)}));
    } else if (errno != EINTR && errno != EAGAIN) {
      return absl::InvalidArgumentError(SystemError(errno, "cannot read the input").message());
    }
  }
  return absl::CancelledError("the input is no longer needed");
}

absl::Status ReadItems(Separator separator, const Latch& stop, ItemSplitter::Sink sink) {
  ItemSplitter splitter(separator, std::move(sink));
  TOWLINE_RETURN_IF_ERROR(
      ReadStdin(stop, [&splitter](absl::string_view piece) { return splitter.Add(piece); }));
  return splitter.Finish();
}

absl::Status CheckInputFile(const std::string& path) {
  struct stat file = {};
  if (access(path.c_str(), R_OK) != 0 || stat(path.c_str(), &file) != 0) {
    return absl::InvalidArgumentError(SystemError(errno, path).message());
  }
  if (!S_ISDIR(file.st_mode) && !S_ISFIFO(file.st_mode)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(path, " is a folder or a pipe, not a file"));
}

std::string ItemKeys::Next(absl::string_view item) {
  const Digest digest = ShortSha256<sizeof(Digest)>(item);
  std::string key(digest.data(), digest.size());
  if (const uint32_t earlier = seen_[digest]++; earlier > 0) absl::StrAppend(&key, earlier);
  return key;
}

}  // namespace towline::cli
