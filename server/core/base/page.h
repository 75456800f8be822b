#ifndef TOWLINE_SERVER_CORE_BASE_PAGE_H_
#define TOWLINE_SERVER_CORE_BASE_PAGE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/pack.h"
#include "towline/v1/packet.pb.h"
#include "towline/v1/task.pb.h"

namespace towline::core {

// An immutable list of packets or of results in one buffer, which is also how it is stored, so a
// task costs no allocation and a page is used as it is read. Copies share the buffer.
//
// Layout: the entries; the end offset of each; their number. Numbers take 4 bytes, little-endian.
// An entry is a byte 0 and a packet's data, if that is all there is to it, or else a byte 1 and an
// encoded v1::Packet (for an input) or v1::Result (with only its output and failure).
class Page {
 public:
  // Checks that bytes from a store are a page of `size` entries.
  static absl::StatusOr<Page> FromBytes(std::string bytes, size_t size);

  size_t size() const { return size_; }
  const std::shared_ptr<const std::string>& bytes() const { return bytes_; }

  // About what the entry takes in a message. Like the readers below, it needs `i` < size().
  size_t EntryBytes(size_t i) const { return Entry(i).size(); }

  // These fill in an empty message.
  void ReadInput(size_t i, v1::Packet& input) const;
  void ReadResult(size_t i, v1::Result& result) const;

  // Whether the entry is small and nothing but data. A result is a success then.
  bool SuitsPack(size_t i) const { return SuitsPack(Entry(i)); }

  // Adds up to `count` entries from `first` on to `pack`, while they suit it and `bytes`, to which
  // they count, is below `max_bytes`. Returns how many.
  size_t ReadIntoPack(size_t first, size_t count, size_t max_bytes, size_t& bytes,
                      v1::Pack& pack) const;

 private:
  friend class PageBuilder;

  Page(std::string bytes, size_t size)
      : bytes_(std::make_shared<const std::string>(std::move(bytes))), size_(size) {}

  static bool SuitsPack(absl::string_view entry);
  size_t End(size_t i) const;
  absl::string_view Entry(size_t i) const;

  std::shared_ptr<const std::string> bytes_;
  size_t size_;
};

class PageBuilder {
 public:
  void AddInput(const v1::Packet& input);

  // Either may be null.
  void AddResult(const v1::Packet* output, const v1::Failure* failure);

  // An input, or the output of a success, that is nothing but its data.
  void AddPlain(absl::string_view data);

  // AddPlain for the next `count` of `pack`, but no further once the page is full. Returns how
  // many.
  size_t AddPacked(PackReader& pack, size_t count);

  size_t size() const { return ends_.size(); }

  // Whether the page is large enough that reading it for one entry would be wasteful.
  bool full() const { return ends_.size() >= kMaxEntries || bytes_.size() >= kBatchBytes; }

  Page Build() &&;

 private:
  static constexpr size_t kMaxEntries = 8192;

  void AddEncoded(const google::protobuf::MessageLite& message);

  std::string bytes_;
  std::vector<uint32_t> ends_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_BASE_PAGE_H_
