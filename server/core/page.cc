#include "server/core/page.h"

#include <glog/logging.h>

#include "common/limits.h"
#include "google/protobuf/io/coded_stream.h"

namespace towline::core {
namespace {

constexpr char kPlain = 0;
constexpr char kEncoded = 1;
constexpr size_t kNumberBytes = 4;
constexpr size_t kMaxEntries = 8192;

uint32_t ReadNumber(const char* at) {
  uint32_t number = 0;
  google::protobuf::io::CodedInputStream::ReadLittleEndian32FromArray(
      reinterpret_cast<const uint8_t*>(at), &number);
  return number;
}

char* WriteNumber(uint32_t number, char* at) {
  google::protobuf::io::CodedOutputStream::WriteLittleEndian32ToArray(
      number, reinterpret_cast<uint8_t*>(at));
  return at + kNumberBytes;
}

// We encoded it, and the store has checked that it is unchanged.
void Parse(absl::string_view entry, google::protobuf::MessageLite& message) {
  CHECK(message.ParseFromArray(entry.data() + 1, static_cast<int>(entry.size() - 1)));
}

}  // namespace

absl::StatusOr<Page> Page::FromBytes(std::string bytes, size_t size) {
  absl::Status malformed = absl::DataLossError("the page is malformed");
  const size_t trailer_bytes = (size + 1) * kNumberBytes;
  if (bytes.size() < trailer_bytes || ReadNumber(&bytes[bytes.size() - kNumberBytes]) != size) {
    return malformed;
  }

  Page page(std::move(bytes), size);
  size_t end = 0;
  for (size_t i = 0; i < size; ++i) {
    if (page.End(i) <= end) return malformed;
    end = page.End(i);
  }
  if (end + trailer_bytes != page.bytes_->size()) return malformed;
  return page;
}

size_t Page::End(size_t i) const {
  return ReadNumber(bytes_->data() + bytes_->size() - (size_ + 1 - i) * kNumberBytes);
}

absl::string_view Page::Entry(size_t i) const {
  CHECK_LT(i, size_);
  const size_t begin = i == 0 ? 0 : End(i - 1);
  return {bytes_->data() + begin, End(i) - begin};
}

void Page::ReadInput(size_t i, v1::Packet& input) const {
  const absl::string_view entry = Entry(i);
  if (entry.front() == kEncoded) return Parse(entry, input);
  input.set_data(entry.data() + 1, entry.size() - 1);
}

void Page::ReadResult(size_t i, v1::Result& result) const {
  const absl::string_view entry = Entry(i);
  if (entry.front() == kEncoded) return Parse(entry, result);
  result.mutable_output()->set_data(entry.data() + 1, entry.size() - 1);
}

void PageBuilder::AddInput(const v1::Packet& input) {
  if (IsPlain(input)) return AddPlain(input.data());
  AddEncoded(input);
}

void PageBuilder::AddResult(const v1::Packet* output, const v1::Failure* failure) {
  if (failure == nullptr && output == nullptr) return AddPlain("");
  if (failure == nullptr && IsPlain(*output)) return AddPlain(output->data());
  v1::Result result;
  if (output != nullptr) *result.mutable_output() = *output;
  if (failure != nullptr) *result.mutable_failure() = *failure;
  AddEncoded(result);
}

bool PageBuilder::full() const {
  return ends_.size() >= kMaxEntries || bytes_.size() >= kBatchBytes;
}

void PageBuilder::AddPlain(absl::string_view data) {
  // A large entry is likely the last: with room for the trailer, it is copied only once.
  if (data.size() >= kBatchBytes / 2) {
    bytes_.reserve(bytes_.size() + 1 + data.size() + (ends_.size() + 2) * kNumberBytes);
  }
  bytes_.push_back(kPlain);
  bytes_.append(data.data(), data.size());
  ends_.push_back(bytes_.size());
}

void PageBuilder::AddEncoded(const google::protobuf::MessageLite& message) {
  bytes_.push_back(kEncoded);
  message.AppendToString(&bytes_);
  ends_.push_back(bytes_.size());
}

Page PageBuilder::Build() && {
  const size_t entry_bytes = bytes_.size();
  bytes_.resize(entry_bytes + (ends_.size() + 1) * kNumberBytes);
  char* at = &bytes_[entry_bytes];
  for (const uint32_t end : ends_) at = WriteNumber(end, at);
  WriteNumber(ends_.size(), at);
  if (bytes_.capacity() > bytes_.size() + bytes_.size() / 8) bytes_.shrink_to_fit();
  return {std::move(bytes_), ends_.size()};
}

}  // namespace towline::core
