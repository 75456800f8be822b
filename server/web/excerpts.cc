#include "server/web/excerpts.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "towline/v1/command.pb.h"

namespace towline::web {
namespace {

using google::protobuf::internal::WireFormatLite;

// The bytes of a packet, be they in it or in a blob.
class Content {
 public:
  Content(const v1::Packet& packet, const Excerpts::ReadBlob& read_blob)
      : packet_(packet), read_blob_(read_blob) {}

  uint64_t size() const {
    return packet_.has_blob() ? packet_.blob().size_bytes() : packet_.data().size();
  }

  // Returns fewer bytes only at the end. `offset` must not be past it.
  absl::StatusOr<std::string> Read(uint64_t offset, size_t max_bytes) {
    if (!packet_.has_blob()) return packet_.data().substr(offset, max_bytes);
    const uint64_t end = std::min(size(), offset + max_bytes);
    if (offset < piece_offset_ || end > piece_offset_ + piece_.size()) {
      // Enough for the ends of two fields, and few enough to be quick with a hostile packet.
      constexpr int kMaxPieces = 8;
      if (++pieces_ > kMaxPieces) return absl::OutOfRangeError("it has too many large fields");
      v1::ReadBlobRequest request;
      *request.mutable_blob() = packet_.blob();
      request.set_offset(offset);
      TOWLINE_ASSIGN_OR_RETURN(piece_, read_blob_(request));
      piece_offset_ = offset;
    }
    return piece_.substr(offset - piece_offset_, max_bytes);
  }

 private:
  const v1::Packet& packet_;
  const Excerpts::ReadBlob& read_blob_;
  std::string piece_;
  uint64_t piece_offset_ = 0;
  int pieces_ = 0;
};

struct Field {
  uint64_t value = 0;  // Or the length of its bytes.
  std::string bytes;   // Their beginning or their end.
  int number = 0;
};

enum class End : uint8_t { kFirst, kLast };

// Returns the first fields of one of command.proto's messages, which protobuf could not do without
// reading all of it. Fails with OUT_OF_RANGE if it is no such message.
absl::StatusOr<std::vector<Field>> ReadFields(Content content, End end, size_t max_bytes) {
  constexpr size_t kMaxFields = 256;
  constexpr size_t kMaxHeadBytes = 15;  // A tag and a varint.
  std::vector<Field> fields;
  for (uint64_t offset = 0; offset < content.size() && fields.size() < kMaxFields;) {
    TOWLINE_ASSIGN_OR_RETURN(const std::string head, content.Read(offset, kMaxHeadBytes));
    google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(head.data()),
                                                  static_cast<int>(head.size()));
    const uint32_t tag = stream.ReadTag();
    Field field{.number = WireFormatLite::GetTagFieldNumber(tag)};
    if (field.number == v1::Command::kFilesFieldNumber) break;  // The last in all of them.
    const WireFormatLite::WireType type = WireFormatLite::GetTagWireType(tag);
    const bool has_bytes = type == WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
    const bool readable = field.number != 0 && stream.ReadVarint64(&field.value) &&
                          (has_bytes || type == WireFormatLite::WIRETYPE_VARINT);
    offset += stream.CurrentPosition();
    if (!readable || (has_bytes && field.value > content.size() - offset)) {
      return absl::OutOfRangeError("it is malformed");
    }
    if (has_bytes) {
      const size_t bytes = std::min<uint64_t>(field.value, max_bytes);
      TOWLINE_ASSIGN_OR_RETURN(
          field.bytes,
          content.Read(end == End::kFirst ? offset : offset + field.value - bytes, bytes));
      offset += field.value;
    }
    fields.push_back(std::move(field));
  }
  return fields;
}

Field FieldNumbered(const std::vector<Field>& fields, int number) {
  const auto found = absl::c_find_if(fields, [&](const Field& f) { return f.number == number; });
  return found == fields.end() ? Field() : *found;
}

// Text in another encoding, or cut in a character, is still text.
bool LooksBinary(absl::string_view bytes) {
  const auto odd = absl::c_count_if(bytes, [](unsigned char byte) {
    return byte < ' ' && !absl::StrContains("\a\b\t\n\v\f\r\x1b", static_cast<char>(byte));
  });
  constexpr int kBytesPerOddOne = 50;
  return odd * kBytesPerOddOne > std::ssize(bytes);
}

std::string AsText(absl::string_view bytes) { return ToUtf8(bytes, std::string::npos); }

Json Excerpt(const Field& field) {
  // A field of the wrong type has a value, but no bytes.
  const uint64_t size = field.bytes.empty() ? 0 : field.value;
  return Json::object({{"size", size},
                       {"text", LooksBinary(field.bytes) ? Json() : Json(AsText(field.bytes))},
                       {"cut", size - field.bytes.size()}});
}

}  // namespace

absl::StatusOr<Json> Excerpts::Plain(const v1::Packet& packet) const {
  Content content(packet, read_blob_);
  TOWLINE_ASSIGN_OR_RETURN(std::string bytes, content.Read(0, max_bytes_));
  return Json::object(
      {{"type", packet.type()}, {"data", Excerpt({content.size(), std::move(bytes)})}});
}

absl::StatusOr<Json> Excerpts::Command(const v1::Packet& packet) const {
  const auto fields = ReadFields({packet, read_blob_}, End::kFirst, max_bytes_);
  if (absl::IsOutOfRange(fields.status())) return Json();
  TOWLINE_RETURN_IF_ERROR(fields.status());
  std::vector<std::string> argv;
  size_t bytes = 0;
  for (const Field& field : *fields) {
    if (field.number != v1::Command::kArgvFieldNumber) continue;
    argv.push_back(AsText(field.bytes));
    bytes += field.bytes.size();
    if (bytes < max_bytes_) continue;
    argv.emplace_back("...");
    break;
  }
  return Json::object(
      {{"argv", argv},
       {"folder", AsText(FieldNumbered(*fields, v1::Command::kFolderFieldNumber).bytes)}});
}

absl::StatusOr<Json> Excerpts::Item(const v1::Packet& packet) const {
  if (!absl::EndsWith(packet.type(),
                      absl::StrCat("/", v1::CommandInput::descriptor()->full_name()))) {
    return Plain(packet);
  }
  const auto fields = ReadFields({packet, read_blob_}, End::kFirst, max_bytes_);
  if (absl::IsOutOfRange(fields.status())) return Plain(packet);
  TOWLINE_RETURN_IF_ERROR(fields.status());
  return Json::object(
      {{"type", ""},
       {"data", Excerpt(FieldNumbered(*fields, v1::CommandInput::kItemFieldNumber))}});
}

absl::StatusOr<Json> Excerpts::CommandResult(const v1::Packet& packet) const {
  using Result = v1::CommandResult;
  const auto fields = ReadFields({packet, read_blob_}, End::kLast, max_bytes_);
  if (absl::IsOutOfRange(fields.status())) return Plain(packet);
  TOWLINE_RETURN_IF_ERROR(fields.status());
  const auto number = [&](int field) {
    return static_cast<int32_t>(FieldNumbered(*fields, field).value);
  };
  return Json::object(
      {{"exit_code", number(Result::kExitCodeFieldNumber)},
       {"signal", number(Result::kSignalFieldNumber)},
       {"stdout", Excerpt(FieldNumbered(*fields, Result::kStdoutDataFieldNumber))},
       {"stderr", Excerpt(FieldNumbered(*fields, Result::kStderrDataFieldNumber))}});
}

}  // namespace towline::web
