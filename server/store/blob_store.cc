#include "server/store/blob_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline {
namespace {

constexpr char kUploadsFolder[] = "/uploads";

bool HasSize(const std::string& path, uint64_t size_bytes) {
  std::error_code error;
  return std::filesystem::file_size(path, error) == size_bytes && !error;
}

absl::Status ValidateDigest(const v1::BlobRef& blob) {
  if (blob.sha256().size() == Sha256::kDigestBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("a blob's `sha256` must have ", Sha256::kDigestBytes, " bytes"));
}

absl::Status Validate(const v1::WriteBlobRequest& request) {
  if (request.upload_id().empty() || request.upload_id().size() > kMaxNameBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("`upload_id` must have 1 to ", kMaxNameBytes, " bytes"));
  }
  if (request.data().size() > kMaxPacketBytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a piece of a blob is over the limit of ", kMaxPacketBytes, " bytes"));
  }
  if (request.offset() > kMaxBlobBytes - request.data().size()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the blob is over the limit of ", kMaxBlobBytes, " bytes"));
  }
  return request.has_finish() ? ValidateDigest(request.finish()) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<BlobStore>> BlobStore::Open(const std::string& folder, bool sync) {
  std::error_code ignored;
  std::filesystem::remove_all(folder + kUploadsFolder, ignored);
  TOWLINE_RETURN_IF_ERROR(CreateFolder(folder + kUploadsFolder));
  return absl::WrapUnique(new BlobStore(folder, sync));
}

std::string BlobStore::PathOf(const std::string& digest) const {
  return absl::StrCat(folder_, "/", absl::BytesToHexString(digest));
}

absl::StatusOr<std::vector<v1::BlobRef>> BlobStore::List() const {
  std::vector<v1::BlobRef> blobs;
  std::error_code error;
  for (std::filesystem::directory_iterator file(folder_, error), end; !error && file != end;
       file.increment(error)) {
    const std::string name = file->path().filename();
    std::error_code gone;
    const uint64_t size_bytes = file->file_size(gone);
    if (gone || name.size() != 2 * Sha256::kDigestBytes ||
        !absl::c_all_of(name, absl::ascii_isxdigit)) {
      continue;
    }
    blobs.emplace_back().set_sha256(absl::HexStringToBytes(name));
    blobs.back().set_size_bytes(size_bytes);
  }
  if (error) return SystemError(error.value(), absl::StrCat("cannot list ", folder_));
  return blobs;
}

absl::StatusOr<std::string> BlobStore::Read(const v1::ReadBlobRequest& request) const {
  const v1::BlobRef& blob = request.blob();
  TOWLINE_RETURN_IF_ERROR(ValidateDigest(blob));
  const std::string path = PathOf(blob.sha256());
  if (!HasSize(path, blob.size_bytes())) return absl::NotFoundError("there is no such blob");
  if (request.offset() > blob.size_bytes()) {
    return absl::OutOfRangeError("`offset` is past the end of the blob");
  }
  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor file, OpenFile(path, O_RDONLY));
  return ReadAt(file.get(), request.offset(),
                std::min<uint64_t>(kBlobPieceBytes, blob.size_bytes() - request.offset()));
}

absl::Status BlobStore::Write(const v1::WriteBlobRequest& request, absl::Time now) {
  TOWLINE_RETURN_IF_ERROR(Validate(request));
  auto upload = uploads_.find(request.upload_id());
  if (request.offset() == 0) {
    if (upload != uploads_.end()) Drop(upload);
    TOWLINE_ASSIGN_OR_RETURN(upload, Begin(request.upload_id(), now));
  } else if (upload == uploads_.end()) {
    // The answer to the last piece may have been lost.
    if (request.has_finish() &&
        HasSize(PathOf(request.finish().sha256()), request.finish().size_bytes())) {
      return sync_ ? SyncPath(folder_) : absl::OkStatus();
    }
    return absl::FailedPreconditionError("there is no such upload; begin again from offset 0");
  }

  upload->second.last_time = now;
  absl::Status status = Append(upload->second, request);
  if (status.ok() && request.has_finish()) status = Install(upload->second, request.finish());
  if (!status.ok() || request.has_finish()) Drop(upload);
  return status;
}

absl::StatusOr<BlobStore::Uploads::iterator> BlobStore::Begin(const std::string& upload_id,
                                                              absl::Time now) {
  DropIdleUploads(now);
  if (uploads_.size() >= kMaxUploads) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the coordinator has its limit of ", kMaxUploads, " open uploads"));
  }
  std::string path = absl::StrCat(folder_, kUploadsFolder, "/", ++uploads_begun_);
  TOWLINE_ASSIGN_OR_RETURN(FileDescriptor file, OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC));
  return uploads_.emplace(upload_id, Upload{std::move(path), std::move(file)}).first;
}

absl::Status BlobStore::Append(Upload& upload, const v1::WriteBlobRequest& request) const {
  const std::string& data = request.data();
  const bool is_repeat = request.offset() + data.size() == upload.size_bytes;
  if (is_repeat) return absl::OkStatus();
  if (request.offset() != upload.size_bytes) {
    return absl::FailedPreconditionError(
        absl::StrCat("the upload has ", upload.size_bytes, " bytes; begin again from offset 0"));
  }
  TOWLINE_RETURN_IF_ERROR(WithContext(WriteAll(upload.file.get(), data), upload.path));
  // Starts the write-back now. One sync of a gigabyte at the end would hold up the database's.
  if (sync_) sync_file_range(upload.file.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
  upload.hash.Add(data);
  upload.size_bytes += data.size();
  return absl::OkStatus();
}

absl::Status BlobStore::Install(Upload& upload, const v1::BlobRef& blob) {
  if (upload.size_bytes != blob.size_bytes() || upload.hash.Finish() != blob.sha256()) {
    return absl::DataLossError("the upload does not have the size and digest in `finish`");
  }
  if ((sync_ && fsync(upload.file.get()) != 0) ||
      rename(upload.path.c_str(), PathOf(blob.sha256()).c_str()) != 0) {
    return SystemError(errno, absl::StrCat("cannot save ", upload.path));
  }
  return sync_ ? SyncPath(folder_) : absl::OkStatus();
}

void BlobStore::Erase(const std::string& digest) {
  // A file that stays is found, and erased, after the next start.
  unlink(PathOf(digest).c_str());
}

void BlobStore::DropIdleUploads(absl::Time now) {
  for (auto upload = uploads_.begin(); upload != uploads_.end();) {
    upload = upload->second.last_time + kUploadPatience <= now ? Drop(upload) : std::next(upload);
  }
}

BlobStore::Uploads::iterator BlobStore::Drop(Uploads::iterator upload) {
  unlink(upload->second.path.c_str());
  return uploads_.erase(upload);
}

}  // namespace towline
