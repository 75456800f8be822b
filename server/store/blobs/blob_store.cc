#include "server/store/blobs/blob_store.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline {
namespace {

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

absl::StatusOr<std::string> BlobStore::Read(const v1::ReadBlobRequest& request) const {
  TOWLINE_RETURN_IF_ERROR(ValidateDigest(request.blob()));
  if (request.offset() > request.blob().size_bytes()) {
    return absl::OutOfRangeError("`offset` is past the end of the blob");
  }
  return shelf_.Read(request.blob(), request.offset());
}

absl::Status BlobStore::Write(const v1::WriteBlobRequest& request, absl::Time now) {
  TOWLINE_RETURN_IF_ERROR(Validate(request));
  if (request.offset() == 0) {
    uploads_.erase(request.upload_id());
    DropIdleUploads(now);
    if (uploads_.size() >= kMaxUploads) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the coordinator has its limit of ", kMaxUploads, " open uploads"));
    }
    TOWLINE_ASSIGN_OR_RETURN(auto draft, shelf_.Begin());
    uploads_.emplace(request.upload_id(), Upload{std::move(draft)});
  }
  const auto upload = uploads_.find(request.upload_id());
  if (upload == uploads_.end()) {
    // The answer to the last piece may have been lost.
    if (request.has_finish() && shelf_.Confirm(request.finish()).ok()) return absl::OkStatus();
    return absl::FailedPreconditionError("there is no such upload; begin again from offset 0");
  }
  upload->second.last_time = now;
  absl::Status status = Continue(upload->second, request);
  if (!status.ok() || request.has_finish()) uploads_.erase(upload);
  return status;
}

absl::Status BlobStore::Continue(Upload& upload, const v1::WriteBlobRequest& request) {
  const std::string& data = request.data();
  if (const bool is_repeat = request.offset() + data.size() == upload.size_bytes; !is_repeat) {
    if (request.offset() != upload.size_bytes) {
      return absl::FailedPreconditionError(
          absl::StrCat("the upload has ", upload.size_bytes, " bytes; begin again from offset 0"));
    }
    TOWLINE_RETURN_IF_ERROR(upload.draft->Append(data));
    upload.hash.Add(data);
    upload.size_bytes += data.size();
  }
  if (!request.has_finish()) return absl::OkStatus();
  const v1::BlobRef& blob = request.finish();
  if (upload.size_bytes != blob.size_bytes() || upload.hash.Finish() != blob.sha256()) {
    return absl::DataLossError("the upload does not have the size and digest in `finish`");
  }
  return upload.draft->Install(blob);
}

void BlobStore::DropIdleUploads(absl::Time now) {
  std::erase_if(uploads_, [now](const auto& entry) {
    return entry.second.last_time + kUploadPatience <= now;
  });
}

}  // namespace towline
