// The encoding of a CommandResult, written and read as a stream.

#include "worker/command_result.h"

#include <array>
#include <cstdint>
#include <utility>

#include "common/status.h"
#include "google/protobuf/io/coded_stream.h"
#include "worker/command.h"

namespace towline {
namespace {

// A field begins with a varint of its number and, in the low bits, its wire type.
constexpr uint64_t kWireTypeBits = 3;
constexpr uint64_t kVarintWireType = 0;
constexpr uint64_t kBytesWireType = 2;

// What precedes the content of a `bytes` field.
std::string FieldHeader(uint64_t field, uint64_t size_bytes) {
  using google::protobuf::io::CodedOutputStream;
  std::array<uint8_t, 20> header;  // Two varints.
  uint8_t* end = header.data();
  end = CodedOutputStream::WriteVarint64ToArray(field << kWireTypeBits | kBytesWireType, end);
  end = CodedOutputStream::WriteVarint64ToArray(size_bytes, end);
  return {header.data(), end};
}

absl::Status NoCommandResult() {
  return absl::DataLossError("the task's output is not a whole towline.v1.CommandResult");
}

}  // namespace

absl::Status internal::WriteCommandResult(v1::CommandResult result, Spool stdout_data,
                                          Spool stderr_data, TaskContext& context) {
  if (stdout_data.in_memory() && stderr_data.in_memory()) {
    result.set_stdout_data(std::move(stdout_data).Take());
    result.set_stderr_data(std::move(stderr_data).Take());
    ToPacket(result, context.output());
    return absl::OkStatus();
  }

  ToPacket(result, context.output());
  Spool head;
  Spool middle;
  TOWLINE_RETURN_IF_ERROR(
      head.Append(context.output().data() + FieldHeader(v1::CommandResult::kStdoutDataFieldNumber,
                                                        stdout_data.size_bytes())));
  TOWLINE_RETURN_IF_ERROR(middle.Append(
      FieldHeader(v1::CommandResult::kStderrDataFieldNumber, stderr_data.size_bytes())));
  return context.UploadOutput(
      [&](uint64_t offset, size_t max_bytes) -> absl::StatusOr<std::string> {
        for (const Spool* part : {&head, &stdout_data, &middle, &stderr_data}) {
          if (offset < part->size_bytes()) return part->Read(offset, max_bytes);
          offset -= part->size_bytes();
        }
        return std::string();
      });
}

// Protobuf's own streams pull their input, and stop at 2 GiB.
CommandResultReader::CommandResultReader(Sink on_stdout, Sink on_stderr)
    : on_stdout_(std::move(on_stdout)), on_stderr_(std::move(on_stderr)) {}

absl::Status CommandResultReader::Add(absl::string_view piece) {
  while (!piece.empty()) {
    if (expecting_ == Expecting::kBytes) {
      const absl::string_view bytes = piece.substr(0, bytes_left_);
      piece.remove_prefix(bytes.size());
      bytes_left_ -= bytes.size();
      if (bytes_left_ == 0) expecting_ = Expecting::kTag;
      if (field_ == v1::CommandResult::kStdoutDataFieldNumber) {
        TOWLINE_RETURN_IF_ERROR(on_stdout_(bytes));
      } else if (field_ == v1::CommandResult::kStderrDataFieldNumber) {
        TOWLINE_RETURN_IF_ERROR(on_stderr_(bytes));
      }
      continue;
    }
    if (varint_bits_ >= 64) return NoCommandResult();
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

absl::Status CommandResultReader::OnVarint(uint64_t value) {
  if (expecting_ == Expecting::kTag) {
    field_ = value >> kWireTypeBits;
    if (field_ == 0) return NoCommandResult();
    switch (value - (field_ << kWireTypeBits)) {
      case kVarintWireType:
        expecting_ = Expecting::kNumber;
        break;
      case kBytesWireType:
        expecting_ = Expecting::kLength;
        break;
      default:
        return NoCommandResult();
    }
  } else if (expecting_ == Expecting::kLength) {
    bytes_left_ = value;
    expecting_ = value == 0 ? Expecting::kTag : Expecting::kBytes;
  } else {
    const auto number = static_cast<int32_t>(value);
    if (field_ == v1::CommandResult::kExitCodeFieldNumber) result_.set_exit_code(number);
    if (field_ == v1::CommandResult::kSignalFieldNumber) result_.set_signal(number);
    expecting_ = Expecting::kTag;
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::CommandResult> CommandResultReader::Finish() const {
  if (expecting_ != Expecting::kTag || varint_bits_ != 0) return NoCommandResult();
  return result_;
}

}  // namespace towline
