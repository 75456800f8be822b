#include "client/blobs/loader.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/blobs/content.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/sha256.h"
#include "common/status.h"

namespace towline::blobs_internal {
namespace {

// A size that a peer claims is believed only up to here. Past it, memory follows the real data.
constexpr uint64_t kMaxReserveBytes = 1024 * kMiB;

absl::Status CheckRef(const v1::BlobRef& blob) {
  if (blob.sha256().size() == Sha256::kDigestBytes) return CheckBlobSize(blob.size_bytes());
  return absl::InvalidArgumentError("a blob is named by a SHA-256 digest of 32 bytes");
}

absl::Status MismatchError(const v1::BlobRef& blob, absl::string_view remedy) {
  return absl::DataLossError(
      absl::StrCat("blob ", FileName(blob), " does not match its digest; ", remedy));
}

}  // namespace

absl::StatusOr<BlobView> Loader::Load(const v1::BlobRef& blob, Holding holding, Effort& effort) {
  TOWLINE_RETURN_IF_ERROR(CheckRef(blob));
  TOWLINE_ASSIGN_OR_RETURN(const auto store, service_.AwaitStore(effort));
  const std::optional<StoreFolder>& folder = store->folder;
  const auto fetch = [&](Sink sink) {
    return Fetch(blob, folder.has_value() ? folder->Open(blob) : std::nullopt, sink, effort);
  };
  std::optional<BlobView> view;
  // No other machine deletes the files of a scratch store.
  if (folder.has_value() && (folder->local() || folder->scratch() || holding != Holding::kMapped)) {
    TOWLINE_ASSIGN_OR_RETURN(view, LoadFromFolder(*folder, blob, holding, effort));
  } else if (cache_ != nullptr) {
    TOWLINE_ASSIGN_OR_RETURN(view, LoadThroughCache(blob, holding, fetch, effort));
  }
  if (view.has_value()) return *std::move(view);

  std::string bytes;
  const auto append = [&](absl::string_view piece) {
    if (bytes.empty()) bytes.reserve(std::min(blob.size_bytes(), kMaxReserveBytes));
    bytes.append(piece.data(), piece.size());
    return absl::OkStatus();
  };
  TOWLINE_RETURN_IF_ERROR(fetch(append));
  return BlobView(std::move(bytes));
}

absl::Status Loader::Stream(const v1::BlobRef& blob, Sink sink, Effort& effort) {
  TOWLINE_RETURN_IF_ERROR(CheckRef(blob));
  TOWLINE_ASSIGN_OR_RETURN(const auto store, service_.AwaitStore(effort));
  if (store->folder.has_value()) return Fetch(blob, store->folder->Open(blob), sink, effort);
  // A damaged copy must not reach the sink, since the blob itself may be sound.
  std::optional<BlobFile> cached = cache_ == nullptr ? std::nullopt : cache_->Open(blob);
  if (cached.has_value() && !checker_.Check(blob, cached->descriptor.get()).ok()) {
    cache_->Remove(blob);
    cached.reset();
  }
  return Fetch(blob, std::move(cached), sink, effort);
}

absl::StatusOr<std::optional<BlobView>> Loader::LoadFromFolder(const StoreFolder& folder,
                                                               const v1::BlobRef& blob,
                                                               Holding holding, Effort& effort) {
  std::optional<BlobFile> file = folder.Open(blob);
  if (!file.has_value()) return std::nullopt;
  absl::StatusOr<BlobView> view = checker_.Read(blob, *std::move(file), holding);
  if (view.ok()) return *std::move(view);
  if (absl::IsDataLoss(view.status())) TOWLINE_RETURN_IF_ERROR(Complain(blob, effort));
  return std::nullopt;
}

absl::StatusOr<std::optional<BlobView>> Loader::LoadThroughCache(
    const v1::BlobRef& blob, Holding holding, absl::FunctionRef<absl::Status(Sink)> fetch,
    Effort& effort) {
  if (std::optional<BlobView> view = ReadCached(blob, cache_->Open(blob), holding)) return view;
  bool fetched = false;
  const auto fill = [&](Sink sink) {
    fetched = true;
    return fetch(sink);
  };
  TOWLINE_ASSIGN_OR_RETURN(std::optional<BlobFile> file, cache_->Add(blob, fill, effort));
  if (fetched && file.has_value()) checker_.Trust(blob, file->descriptor.get());
  return ReadCached(blob, std::move(file), holding);
}

std::optional<BlobView> Loader::ReadCached(const v1::BlobRef& blob, std::optional<BlobFile> file,
                                           Holding holding) {
  if (!file.has_value()) return std::nullopt;
  absl::StatusOr<BlobView> view = checker_.Read(blob, *std::move(file), holding);
  if (view.ok()) return *std::move(view);
  cache_->Remove(blob);
  return std::nullopt;
}

absl::Status Loader::Fetch(const v1::BlobRef& blob, std::optional<BlobFile> file, Sink sink,
                           Effort& effort) {
  const bool hashes = !IsRandomName(blob.sha256());
  Sha256 digest;
  uint64_t offset = 0;
  bool too_long = false;
  const auto take = [&](absl::string_view piece) {
    TOWLINE_RETURN_IF_ERROR(effort.Final(effort.Check()));
    too_long = piece.size() > blob.size_bytes() - offset;
    if (too_long) return effort.Final(absl::DataLossError("there is too much"));
    if (hashes) digest.Add(piece);
    offset += piece.size();
    effort.NoteProgress();
    return effort.Final(sink(piece));
  };
  const absl::Status status = effort.Repeat([&]() -> absl::Status {
    while (file.has_value() && offset < blob.size_bytes()) {
      const absl::StatusOr<std::string> piece = ReadAt(
          file->descriptor.get(), offset, std::min(blob.size_bytes() - offset, kBlobPieceBytes));
      if (!piece.ok() || piece->empty()) break;
      TOWLINE_RETURN_IF_ERROR(take(*piece));
    }
    file.reset();
    if (offset == blob.size_bytes()) return absl::OkStatus();
    TOWLINE_ASSIGN_OR_RETURN(const auto store, service_.GetStore(effort));
    if (objects_.IsUsable(*store)) {
      absl::Status direct = objects_.Download(blob, offset, take, effort);
      if (!effort.MayTryOtherWay(direct)) return direct;
    }
    return service_.Download(blob, offset, take, effort);
  });
  if (!too_long) TOWLINE_RETURN_IF_ERROR(status);
  if (!too_long && offset == blob.size_bytes() && (!hashes || digest.Finish() == blob.sha256())) {
    return absl::OkStatus();
  }
  TOWLINE_RETURN_IF_ERROR(Complain(blob, effort));
  return MismatchError(blob, "the coordinator finds it intact, so read it again");
}

absl::Status Loader::Complain(const v1::BlobRef& blob, Effort& effort) {
  absl::StatusOr<bool> intact = false;
  effort.Repeat([&] { return (intact = service_.IsIntact(blob, effort)).status(); }).IgnoreError();
  return intact.value_or(false) ? absl::OkStatus() : MismatchError(blob, "send its data again");
}

}  // namespace towline::blobs_internal
