#include "client/command/encoding.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "google/protobuf/io/coded_stream.h"

namespace towline {
namespace {

// A field begins with a varint of its number and, in the low bits, its wire type.
constexpr uint64_t kWireTypeBits = 3;
constexpr uint64_t kVarintWireType = 0;
constexpr uint64_t kBytesWireType = 2;

constexpr int kFilesField = v1::Command::kFilesFieldNumber;
static_assert(kFilesField == v1::CommandInput::kFilesFieldNumber &&
              kFilesField == v1::CommandResult::kFilesFieldNumber);

// What precedes the content of a `bytes` or message field.
std::string FieldHeader(uint64_t field, uint64_t size_bytes) {
  using google::protobuf::io::CodedOutputStream;
  std::array<uint8_t, 20> header;  // Two varints.
  uint8_t* end = header.data();
  end = CodedOutputStream::WriteVarint64ToArray(field << kWireTypeBits | kBytesWireType, end);
  end = CodedOutputStream::WriteVarint64ToArray(size_bytes, end);
  return {header.data(), end};
}

}  // namespace

Parcel::Parcel(const google::protobuf::MessageLite& head) {
  Packet packet;
  codec_internal::WriteMessage(head, packet);
  type_ = std::move(*packet.mutable_type());
  Add(std::move(*packet.mutable_data()), nullptr, 0, 0);
}

void Parcel::AddBytesField(int number, uint64_t size_bytes, Source source) {
  if (size_bytes > 0) Add(FieldHeader(number, size_bytes), std::move(source), 0, size_bytes);
}

void Parcel::AddFile(v1::FilePiece first, uint64_t size_bytes, const Source& source) {
  uint64_t offset = 0;
  do {
    const uint64_t size = std::min<uint64_t>(size_bytes - offset, kFilePieceBytes);
    std::string fields = first.SerializeAsString();
    first.Clear();
    if (size > 0) fields += FieldHeader(v1::FilePiece::kDataFieldNumber, size);
    Add(FieldHeader(kFilesField, fields.size() + size) + fields, source, offset, size);
    offset += size;
  } while (offset < size_bytes);
}

void Parcel::Add(std::string prefix, Source source, uint64_t source_offset, uint64_t source_bytes) {
  const uint64_t start = std::exchange(size_bytes_, size_bytes_ + prefix.size() + source_bytes);
  parts_.push_back({start, std::move(prefix), std::move(source), source_offset, source_bytes});
}

absl::StatusOr<std::string> Parcel::Read(uint64_t offset, size_t max_bytes) const {
  std::string bytes;
  while (bytes.size() < max_bytes && offset + bytes.size() < size_bytes_) {
    const uint64_t at = offset + bytes.size();
    const Part& part = *(std::ranges::upper_bound(parts_, at, {}, &Part::start) - 1);
    const size_t room = max_bytes - bytes.size();
    if (at - part.start < part.prefix.size()) {
      bytes.append(part.prefix, at - part.start, room);
      continue;
    }
    const uint64_t done = at - part.start - part.prefix.size();
    const size_t size = std::min<uint64_t>(part.source_bytes - done, room);
    TOWLINE_ASSIGN_OR_RETURN(const std::string more, part.source(part.source_offset + done, size));
    if (more.size() != size) return absl::DataLossError("a file shrank while it was being read");
    bytes += more;
  }
  return bytes;
}

absl::StatusOr<Packet> Parcel::MakePacket(size_t max_bytes) const {
  Packet packet;
  packet.set_type(type_);
  if (size_bytes_ <= max_bytes) {
    TOWLINE_ASSIGN_OR_RETURN(*packet.mutable_data(), Read(0, max_bytes));
  }
  return packet;
}

absl::Status ParcelReader::Add(absl::string_view piece) {
  while (!piece.empty()) {
    if (expecting_ == Expecting::kBytes) {
      const absl::string_view bytes = piece.substr(0, bytes_left_);
      piece.remove_prefix(bytes.size());
      TOWLINE_RETURN_IF_ERROR(OnBytes(bytes));
      continue;
    }
    if (varint_bits_ >= 64) return Malformed();
    encoded_ += piece.front();
    const auto byte = static_cast<unsigned char>(piece.front());
    piece.remove_prefix(1);
    varint_ |= uint64_t{byte & 0x7FU} << varint_bits_;
    varint_bits_ += 7;
    if (byte < 0x80) {
      varint_bits_ = 0;
      TOWLINE_RETURN_IF_ERROR(OnVarint(std::exchange(varint_, 0)));
    }
  }
  return absl::OkStatus();
}

absl::Status ParcelReader::Finish() const {
  return expecting_ == Expecting::kTag && varint_bits_ == 0 ? absl::OkStatus() : Malformed();
}

absl::Status ParcelReader::OnVarint(uint64_t value) {
  if (expecting_ == Expecting::kNumber) {
    return field_ == kFilesField || InStream() ? Malformed() : EndField();
  }
  if (expecting_ == Expecting::kLength) {
    if (!InStream() && value > kMaxCommandHeadBytes) return Malformed();
    if (field_ == kFilesField) encoded_.clear();
    bytes_left_ = value;
    expecting_ = Expecting::kBytes;
    return value == 0 ? EndField() : absl::OkStatus();
  }
  field_ = value >> kWireTypeBits;
  const uint64_t wire_type = value - (field_ << kWireTypeBits);
  expecting_ = wire_type == kVarintWireType ? Expecting::kNumber : Expecting::kLength;
  const bool known = wire_type == kVarintWireType || wire_type == kBytesWireType;
  return field_ != 0 && known ? absl::OkStatus() : Malformed();
}

absl::Status ParcelReader::OnBytes(absl::string_view bytes) {
  bytes_left_ -= bytes.size();
  if (InStream()) {
    const bool is_stdout = field_ == v1::CommandResult::kStdoutDataFieldNumber;
    TOWLINE_RETURN_IF_ERROR((is_stdout ? sinks_.on_stdout : sinks_.on_stderr)(bytes));
  } else if (field_ != kFilesField || sinks_.on_file != nullptr) {
    absl::StrAppend(&encoded_, bytes);
  }
  return bytes_left_ == 0 ? EndField() : absl::OkStatus();
}

absl::Status ParcelReader::EndField() {
  expecting_ = Expecting::kTag;
  if (field_ == kFilesField) {
    v1::FilePiece piece;
    if (!piece.ParseFromString(encoded_)) return Malformed();
    if (sinks_.on_file != nullptr) TOWLINE_RETURN_IF_ERROR(sinks_.on_file(piece));
  } else if (!InStream()) {
    head_bytes_ += encoded_.size();
    if (head_bytes_ > kMaxCommandHeadBytes || !head_.MergeFromString(encoded_)) return Malformed();
  }
  encoded_.clear();
  return absl::OkStatus();
}

bool ParcelReader::InStream() const {
  return sinks_.on_stdout != nullptr && (field_ == v1::CommandResult::kStdoutDataFieldNumber ||
                                         field_ == v1::CommandResult::kStderrDataFieldNumber);
}

absl::Status ParcelReader::Malformed() const {
  return absl::DataLossError(absl::StrCat("the packet is not a whole ", head_.GetTypeName(),
                                          " with up to ", kMaxCommandHeadBytes / kMiB,
                                          " MiB beside its files and output"));
}

absl::Status ReadParcel(ByteSource source, google::protobuf::MessageLite& head,
                        ParcelReader::Sinks sinks) {
  ParcelReader reader(head, std::move(sinks));
  TOWLINE_RETURN_IF_ERROR(source([&reader](absl::string_view piece) { return reader.Add(piece); }));
  return reader.Finish();
}

bool IsCommandInput(const Packet& input) {
  return input.type() == "type.googleapis.com/towline.v1.CommandInput";
}

bool IsCommandResult(const Packet& output) {
  return output.type() == "type.googleapis.com/towline.v1.CommandResult";
}

v1::CommandInput ToCommandInput(const CommandItem& item) {
  v1::CommandInput input;
  input.set_item(item.text);
  for (const CommandItem::Field& field : item.fields) {
    v1::CommandInput::Field& added = *input.add_fields();
    added.set_name(field.name);
    added.set_value(field.value);
  }
  return input;
}

CommandItem ToItem(v1::CommandInput input) {
  CommandItem item = {.text = std::move(*input.mutable_item())};
  for (v1::CommandInput::Field& field : *input.mutable_fields()) {
    item.fields.push_back({std::move(*field.mutable_name()), std::move(*field.mutable_value())});
  }
  return item;
}

}  // namespace towline
