#include "cli/input/items.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/sha256.h"
#include "common/status.h"

namespace towline::cli {
namespace {

constexpr std::array<absl::string_view, 3> kMarks = {kUtf8Mark, kLittleEndianMark, kBigEndianMark};

// Refuses an encoding in which the byte-order mark at the front of `head` would be text.
absl::Status CheckMark(absl::string_view head, const std::string& encoding) {
  for (const absl::string_view mark : kMarks) {
    if (!absl::StartsWith(head, mark)) continue;
    TOWLINE_ASSIGN_OR_RETURN(Decoder decoder, Decoder::Create(encoding));
    std::string text;
    if (decoder.Add(mark, text) && (text.empty() || text == kUtf8Mark)) break;
    const absl::string_view marked = mark == kUtf8Mark ? "UTF-8" : "UTF-16";
    return BadLine(1, absl::StrCat("begins with a byte-order mark of ", marked, ", so it is not ",
                                   encoding, "; give --encoding ", marked));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status BadLine(uint64_t line, absl::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat("line ", line, " of the input ", problem));
}

ItemSplitter::ItemSplitter(Separator separator, Sink sink, std::string encoding)
    : separator_(separator), sink_(std::move(sink)), encoding_(std::move(encoding)) {}

absl::Status ItemSplitter::Add(absl::string_view piece) {
  if (begun_) return Decode(piece);
  absl::StrAppend(&head_, piece);
  const bool may_be_mark = absl::c_any_of(kMarks, [this](absl::string_view mark) {
    return head_.size() < mark.size() && absl::StartsWith(mark, head_);
  });
  return may_be_mark ? absl::OkStatus() : Begin();
}

absl::Status ItemSplitter::Finish() {
  if (!begun_) TOWLINE_RETURN_IF_ERROR(Begin());
  std::string text;
  if (decoder_.has_value() && !decoder_->Finish(text)) {
    return Error(absl::StrCat("ends in the middle of a ", encoding_, " character"));
  }
  TOWLINE_RETURN_IF_ERROR(Split(text));
  return item_.empty() ? absl::OkStatus() : EndItem();
}

absl::Status ItemSplitter::Begin() {
  begun_ = true;
  if (encoding_.empty() && separator_ != Separator::kNul && HasUtf16Mark(head_)) {
    encoding_ = "UTF-16";
  }
  if (!encoding_.empty()) {
    TOWLINE_RETURN_IF_ERROR(CheckMark(head_, encoding_));
    TOWLINE_ASSIGN_OR_RETURN(decoder_, Decoder::Create(encoding_));
  }
  return Decode(std::exchange(head_, ""));
}

absl::Status ItemSplitter::Decode(absl::string_view piece) {
  if (!decoder_.has_value()) return Split(piece);
  std::string text;
  const bool valid = decoder_->Add(piece, text);
  TOWLINE_RETURN_IF_ERROR(Split(text));
  return valid ? absl::OkStatus() : Error(absl::StrCat("is not valid ", encoding_));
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
    if (end == '\n' && break_before_ == "\r" && item_.empty()) {
      break_before_ = "\r\n";
    } else {
      TOWLINE_RETURN_IF_ERROR(EndItem());
      break_before_ = end == '\r' ? "\r" : "\n";
    }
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
