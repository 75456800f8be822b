// A Command, CommandInput or CommandResult of any size, written and read in bounded memory.
// Protobuf's own streams hold a whole field, pull their input, and stop at 2 GiB.

#ifndef TOWLINE_CLIENT_COMMAND_ENCODING_H_
#define TOWLINE_CLIENT_COMMAND_ENCODING_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/blobs.h"
#include "client/codec.h"
#include "client/command/command_line.h"
#include "common/limits.h"
#include "towline/v1/command.pb.h"

namespace towline {

// A message without its files and output.
inline constexpr size_t kMaxCommandHeadBytes = 16 * kMiB;

inline constexpr size_t kFilePieceBytes = kMiB;

// The encoding of one message. Its bulk stays where it is until it is read. Not thread-safe.
class Parcel {
 public:
  // Returns exactly `size` bytes from `offset`.
  using Source = std::function<absl::StatusOr<std::string>(uint64_t offset, size_t size)>;

  // Begins with the fields of `head`.
  explicit Parcel(const google::protobuf::MessageLite& head);

  void AddBytesField(int number, uint64_t size_bytes, Source source);

  // Adds `first`, which has no data, to `files`, and as many more pieces as the content needs.
  void AddFile(v1::FilePiece first, uint64_t size_bytes, const Source& source);

  uint64_t size_bytes() const { return size_bytes_; }

  // As Blobs::Reader.
  absl::StatusOr<std::string> Read(uint64_t offset, size_t max_bytes) const;

  // A packet with the message's type, and its data if that is at most `max_bytes`.
  absl::StatusOr<Packet> MakePacket(size_t max_bytes) const;

 private:
  struct Part {
    uint64_t start;
    std::string prefix;
    Source source;
    uint64_t source_offset;
    uint64_t source_bytes;
  };

  void Add(std::string prefix, Source source, uint64_t source_offset, uint64_t source_bytes);

  std::string type_;
  std::vector<Part> parts_;
  uint64_t size_bytes_ = 0;
};

// Decodes a message from pieces that are cut anywhere. Not thread-safe.
class ParcelReader {
 public:
  // An error of one of these ends the reading.
  struct Sinks {
    // For a CommandResult, which needs both. They get the next bytes of a stream.
    std::function<absl::Status(absl::string_view)> on_stdout;
    std::function<absl::Status(absl::string_view)> on_stderr;

    // Without it, files are passed over.
    std::function<absl::Status(const v1::FilePiece&)> on_file;
  };

  // `head` gets all other fields, and must outlive the reader.
  ParcelReader(google::protobuf::MessageLite& head, Sinks sinks)
      : head_(head), sinks_(std::move(sinks)) {}

  // These return a sink's error, or DATA_LOSS if the bytes are not such a message.
  absl::Status Add(absl::string_view piece);
  absl::Status Finish() const;

 private:
  enum class Expecting : uint8_t { kTag, kNumber, kLength, kBytes };

  absl::Status OnVarint(uint64_t value);
  absl::Status OnBytes(absl::string_view bytes);
  absl::Status EndField();
  bool InStream() const;
  absl::Status Malformed() const;

  google::protobuf::MessageLite& head_;
  const Sinks sinks_;
  uint64_t head_bytes_ = 0;

  Expecting expecting_ = Expecting::kTag;
  uint64_t field_ = 0;
  std::string encoded_;  // Of the field: all, or only the content of a FilePiece.
  uint64_t bytes_left_ = 0;
  uint64_t varint_ = 0;
  int varint_bits_ = 0;
};

// Passes all bytes of something to a sink, in order.
using ByteSource = absl::FunctionRef<absl::Status(Blobs::Sink)>;

// Runs a ParcelReader over all of `source`.
absl::Status ReadParcel(ByteSource source, google::protobuf::MessageLite& head,
                        ParcelReader::Sinks sinks);

// Whether a task's input is a CommandInput, and not the bytes of an item.
bool IsCommandInput(const Packet& input);

// Whether a task's output is a CommandResult.
bool IsCommandResult(const Packet& output);

v1::CommandInput ToCommandInput(const CommandItem& item);
CommandItem ToItem(v1::CommandInput input);

}  // namespace towline

#endif  // TOWLINE_CLIENT_COMMAND_ENCODING_H_
