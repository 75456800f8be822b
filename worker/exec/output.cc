#include "worker/exec/output.h"

#include <sys/statvfs.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::internal {
namespace {

// What an endless output leaves of the disk for everything else, and how often that is looked at.
constexpr uint64_t kSpareDiskBytes = 256 * kMiB;
constexpr uint64_t kDiskCheckBytes = 8 * kMiB;

}  // namespace

absl::Status CommandOutput::Append(v1::OutputStream stream, absl::string_view piece) {
  TOWLINE_RETURN_IF_ERROR(CheckRoom(piece.size()));
  return (stream == v1::OUTPUT_STREAM_STDOUT ? stdout_ : stderr_).Append(piece);
}

absl::Status CommandOutput::CheckRoom(size_t more_bytes) const {
  const uint64_t bytes = stdout_.size_bytes() + stderr_.size_bytes() + more_bytes;
  if (bytes > kMaxBlobBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the command printed over the limit of ",
                                                     kMaxBlobBytes / kMiB / kKiB, " GiB"));
  }
  if (bytes % kDiskCheckBytes >= more_bytes) return absl::OkStatus();
  const std::string folder = TemporaryFolder();
  struct statvfs disk = {};
  if (statvfs(folder.c_str(), &disk) != 0 || disk.f_blocks == 0 ||
      disk.f_bavail * disk.f_frsize >= std::min(bytes, kSpareDiskBytes)) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrCat("the command printed ", bytes / kMiB,
                                                   " MiB, and the disk of ", folder,
                                                   " (the worker's TMPDIR) is nearly full"));
}

Parcel CommandOutput::MakeParcel(const v1::CommandResult& result) const {
  Parcel parcel(result);
  const auto add = [&parcel](int field, const Spool& spool) {
    parcel.AddBytesField(field, spool.size_bytes(), [&spool](uint64_t offset, size_t size) {
      return spool.Read(offset, size);
    });
  };
  add(v1::CommandResult::kStdoutDataFieldNumber, stdout_);
  add(v1::CommandResult::kStderrDataFieldNumber, stderr_);
  return parcel;
}

}  // namespace towline::internal
