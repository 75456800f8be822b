// Turning the input of `towline map` into items.

#ifndef TOWLINE_CLI_INPUT_ITEMS_H_
#define TOWLINE_CLI_INPUT_ITEMS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "cli/shell/signals.h"
#include "common/decoder.h"
#include "common/limits.h"

namespace towline::cli {

inline constexpr size_t kMaxItemBytes = 16 * kMiB;

// INVALID_ARGUMENT: "line 3 of the input PROBLEM".
absl::Status BadLine(uint64_t line, absl::string_view problem);

enum class Separator : uint8_t {
  // LF, CRLF or CR. Empty lines and byte-order marks are dropped, and UTF-16 that begins with its
  // mark becomes UTF-8. All other bytes stay as they are.
  kLine,

  // The same, with empty lines.
  kEveryLine,

  // NUL. No byte is touched, and an item can be empty.
  kNul,
};

// Splits a stream, cut anywhere into pieces, into items. Each is handed on as soon as it is whole.
//
// Errors are the sink's, or INVALID_ARGUMENT with the number of the line: an item over
// kMaxItemBytes, NUL in a line, bytes that are not of the encoding. After one, make no further
// call.
class ItemSplitter {
 public:
  using Sink = std::function<absl::Status(std::string item)>;

  // With an `encoding`, as Decoder names it, the stream is turned into UTF-8 before it is split.
  ItemSplitter(Separator separator, Sink sink, std::string encoding = "");

  absl::Status Add(absl::string_view piece);

  // Ends the stream. The last item needs no separator.
  absl::Status Finish();

  // For the sink: the number of the line or item that it is given, from 1.
  uint64_t number() const { return number_ - 1; }

  // For the sink: the LF, CRLF or CR before the line that it is given.
  absl::string_view break_before() const { return break_before_; }

 private:
  absl::Status Begin();
  absl::Status Decode(absl::string_view piece);
  absl::Status Split(absl::string_view text);
  absl::Status EndItem();
  absl::Status Error(absl::string_view problem) const;

  const Separator separator_;
  const Sink sink_;
  std::string encoding_;
  std::optional<Decoder> decoder_;
  bool begun_ = false;
  std::string head_;  // The first bytes, while they may be a part of a byte-order mark.
  std::string item_;
  uint64_t number_ = 1;  // Of the line or item that is being read.
  absl::string_view break_before_;
};

// Reads stdin to its end, and hands each piece to `sink`. CANCELLED once `stop` is set.
absl::Status ReadStdin(const Latch& stop,
                       const std::function<absl::Status(absl::string_view)>& sink);

// The same, item by item.
absl::Status ReadItems(Separator separator, const Latch& stop, ItemSplitter::Sink sink);

// INVALID_ARGUMENT unless the file can be read, and more than once, as an upload needs it.
absl::Status CheckInputFile(const std::string& path);

// Makes the keys by which a named group knows its items. A key depends on the item's content, and
// on how often that came before, so an item that is listed twice is two tasks.
class ItemKeys {
 public:
  std::string Next(absl::string_view item);

 private:
  // 160 bits of SHA-256. A stored group is found by these, so they must never change.
  using Digest = std::array<char, 20>;

  absl::flat_hash_map<Digest, uint32_t> seen_;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_INPUT_ITEMS_H_
