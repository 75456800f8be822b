#include "client/blobs.h"

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/sha256.h"
#include "common/status.h"
#include "common/text.h"
#include "towline/v1/blob.pb.h"

namespace towline {
namespace {

constexpr absl::Duration kShortestPause = absl::Milliseconds(10);
constexpr absl::Duration kLongestPause = absl::Seconds(1);

// How often an upload begins again because the coordinator restarted and forgot it.
constexpr int kMaxUploadAttempts = 8;

// A size that a peer claims is believed only up to here. Past it, memory follows the real data.
constexpr uint64_t kMaxReserveBytes = 1024 * kMiB;

absl::StatusOr<v1::BlobRef> Measure(Blobs::Reader reader) {
  Sha256 digest;
  v1::BlobRef blob;
  while (true) {
    TOWLINE_ASSIGN_OR_RETURN(const std::string piece, reader(blob.size_bytes(), kBlobPieceBytes));
    if (piece.empty()) break;
    digest.Add(piece);
    blob.set_size_bytes(blob.size_bytes() + piece.size());
    if (blob.size_bytes() > kMaxBlobBytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat("a blob is at most ", kMaxBlobBytes, " bytes; split the data"));
    }
  }
  blob.set_sha256(digest.Finish());
  return blob;
}

}  // namespace

Blobs::Blobs(std::shared_ptr<Channel> channel, absl::Duration patience)
    : channel_(std::move(channel)), patience_(patience) {}

absl::StatusOr<v1::BlobRef> Blobs::Put(absl::string_view data, absl::Time deadline) {
  return PutFrom(
      [data](uint64_t offset, size_t max_bytes) -> absl::StatusOr<std::string> {
        return std::string(data.substr(offset, max_bytes));
      },
      deadline);
}

absl::StatusOr<v1::BlobRef> Blobs::PutFile(const std::string& path, absl::Time deadline) {
  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor file, OpenFile(path, O_RDONLY));
  absl::StatusOr<v1::BlobRef> blob = PutFrom(
      [&file](uint64_t offset, size_t max_bytes) { return ReadAt(file.get(), offset, max_bytes); },
      deadline);
  if (!blob.ok()) return WithContext(blob.status(), absl::StrCat("cannot upload ", path));
  return blob;
}

absl::StatusOr<v1::BlobRef> Blobs::PutFrom(Reader reader, absl::Time deadline) {
  TOWLINE_ASSIGN_OR_RETURN(v1::BlobRef blob, Measure(reader));
  absl::Status status;
  for (int attempt = 0; attempt < kMaxUploadAttempts; ++attempt) {
    // This also finds an upload that was finished just before its answer was lost.
    status = Keep(blob, deadline);
    if (absl::IsNotFound(status)) status = Upload(blob, reader, deadline);
    if (!absl::IsFailedPrecondition(status)) break;
  }
  TOWLINE_RETURN_IF_ERROR(status);
  return blob;
}

absl::Status Blobs::Upload(const v1::BlobRef& blob, Reader reader, absl::Time deadline) {
  v1::WriteBlobRequest request;
  v1::WriteBlobResponse response;
  request.set_upload_id(RandomId());
  while (!request.has_finish()) {
    request.set_offset(request.offset() + request.data().size());
    const uint64_t left = blob.size_bytes() - request.offset();
    TOWLINE_ASSIGN_OR_RETURN(*request.mutable_data(),
                             reader(request.offset(), std::min<uint64_t>(left, kBlobPieceBytes)));
    if (request.data().size() >= left) {
      *request.mutable_finish() = blob;
    } else if (request.data().empty()) {
      return absl::DataLossError("the content shrank while it was being uploaded");
    }
    TOWLINE_RETURN_IF_ERROR(Call("WriteBlob", request, response, deadline));
  }
  return absl::OkStatus();
}

absl::Status Blobs::Get(const v1::BlobRef& blob, Sink sink, absl::Time deadline) {
  v1::ReadBlobRequest request;
  v1::ReadBlobResponse response;
  *request.mutable_blob() = blob;
  Sha256 digest;
  while (request.offset() < blob.size_bytes()) {
    TOWLINE_RETURN_IF_ERROR(Call("ReadBlob", request, response, deadline));
    if (response.data().empty()) break;
    digest.Add(response.data());
    TOWLINE_RETURN_IF_ERROR(sink(response.data()));
    request.set_offset(request.offset() + response.data().size());
  }
  if (request.offset() == blob.size_bytes() && digest.Finish() == blob.sha256()) {
    return absl::OkStatus();
  }
  return absl::DataLossError(absl::StrCat("blob ", absl::BytesToHexString(blob.sha256()),
                                          " does not match its digest; send its data again"));
}

absl::Status Blobs::Keep(const v1::BlobRef& blob, absl::Time deadline) {
  v1::KeepBlobRequest request;
  v1::KeepBlobResponse response;
  *request.mutable_blob() = blob;
  return Call("KeepBlob", request, response, deadline);
}

absl::Status Blobs::Deflate(v1::Packet& packet, size_t max_bytes, absl::Time deadline) {
  if (packet.has_blob() || packet.ByteSizeLong() <= max_bytes) return absl::OkStatus();
  TOWLINE_ASSIGN_OR_RETURN(v1::BlobRef blob, Put(packet.data(), deadline));
  *packet.mutable_blob() = std::move(blob);
  std::string().swap(*packet.mutable_data());
  return absl::OkStatus();
}

absl::Status Blobs::Inflate(v1::Packet& packet, absl::Time deadline) {
  if (!packet.has_blob()) return absl::OkStatus();
  std::string data;
  data.reserve(std::min(packet.blob().size_bytes(), kMaxReserveBytes));
  const auto append = [&data](absl::string_view piece) {
    data.append(piece.data(), piece.size());
    return absl::OkStatus();
  };
  TOWLINE_RETURN_IF_ERROR(Get(packet.blob(), append, deadline));
  packet.clear_blob();
  packet.set_data(std::move(data));
  return absl::OkStatus();
}

void Blobs::Stop() {
  const absl::MutexLock lock(&mutex_);
  stopped_ = true;
}

absl::Status Blobs::Call(absl::string_view method, const google::protobuf::MessageLite& request,
                         google::protobuf::MessageLite& response, absl::Time deadline) {
  const std::string path = absl::StrCat("/towline.v1.BlobService/", method);
  absl::Time give_up = absl::InfiniteFuture();
  absl::Duration pause = absl::ZeroDuration();
  while (true) {
    TOWLINE_RETURN_IF_ERROR(Pause(std::min(pause, deadline - absl::Now())));
    absl::Status status = channel_->Call(path, request, response, deadline);
    // A coordinator that stops cancels the calls that it has not begun to answer.
    if (!absl::IsUnavailable(status) && !absl::IsCancelled(status)) return status;
    give_up = std::min(give_up, absl::Now() + patience_);
    if (absl::Now() >= give_up) return status;
    pause = std::clamp(2 * pause, kShortestPause, kLongestPause);
  }
}

absl::Status Blobs::Pause(absl::Duration pause) {
  const absl::MutexLock lock(&mutex_);
  if (pause > absl::ZeroDuration()) mutex_.AwaitWithTimeout(absl::Condition(&stopped_), pause);
  return stopped_ ? absl::CancelledError("the transfer of a blob was stopped") : absl::OkStatus();
}

}  // namespace towline
