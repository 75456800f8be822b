#include "worker/python/wire.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/blob_name.h"
#include "common/limits.h"

namespace towline::python {
namespace {

constexpr char kContextType[] = "application/x-towline-context-4;python=";
constexpr char kAddressMark[] = "\1";

// A call can write anything to the pipe, so a header is not trusted with more.
constexpr uint64_t kMaxReserveBytes = 1024 * kMiB;

// Moves bytes until `to` has `size`, and returns whether it does.
bool Fill(std::string& to, size_t size, absl::string_view& from) {
  const size_t count = std::min(size - to.size(), from.size());
  to.append(from.data(), count);
  from.remove_prefix(count);
  return to.size() == size;
}

}  // namespace

std::optional<Frame> FrameReader::Take(absl::string_view& data) {
  FrameHeader header;
  if (!Fill(header_, sizeof(header), data)) return std::nullopt;
  std::memcpy(static_cast<void*>(&header), header_.data(), sizeof(header));
  payload_.reserve(std::min(header.payload_bytes, kMaxReserveBytes));
  if (!Fill(payload_, header.payload_bytes, data)) return std::nullopt;
  header_.clear();
  return Frame{header.kind, header.number, std::exchange(payload_, {})};
}

absl::StatusOr<Context> Context::Parse(const v1::Packet& shared, absl::string_view python) {
  static_assert(std::endian::native == std::endian::little);
  struct {
    double timeout_seconds;
    double patience_seconds;
    uint64_t max_calls;
    uint64_t tenant;
    uint64_t output_group;
    uint32_t epoch;
    Role role;
  } header = {};
  absl::string_view version = shared.type();
  const absl::string_view data = shared.data();
  if (!absl::ConsumePrefix(&version, kContextType) || data.size() < sizeof(header)) {
    return absl::InvalidArgumentError("it is not from a towline.Executor of this version");
  }
  if (version != python) {
    return absl::InvalidArgumentError(absl::StrCat("the caller's Python is ", version,
                                                   " and the worker's is ", python,
                                                   ", but they must be the same version"));
  }
  std::memcpy(&header, data.data(), sizeof(header));
  return Context{.timeout = absl::Seconds(header.timeout_seconds),
                 .patience = absl::Seconds(header.patience_seconds),
                 .max_calls = header.max_calls,
                 .tenant = header.tenant,
                 .output_group = header.output_group,
                 .epoch = header.epoch,
                 .role = header.role};
}

std::string TopicOf(uint64_t group_id, absl::string_view name) {
  return absl::StrCat("towline.group.", group_id, ".", name);
}

std::string WriteAddress(const v1::BlobRef& blob) {
  return absl::StrCat(kAddressMark, BytesOf<uint64_t>(blob.size_bytes()), blob.sha256());
}

std::optional<v1::BlobRef> ReadAddress(absl::string_view address) {
  uint64_t size = 0;
  if (!absl::ConsumePrefix(&address, kAddressMark) ||
      address.size() != sizeof(size) + kBlobNameBytes) {
    return std::nullopt;
  }
  std::memcpy(&size, address.data(), sizeof(size));
  v1::BlobRef blob;
  blob.set_size_bytes(size);
  blob.set_sha256(std::string(address.substr(sizeof(size))));
  return blob;
}

}  // namespace towline::python
