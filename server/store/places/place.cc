#include "server/store/places/place.h"

#include <fcntl.h>

#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/sha256.h"
#include "common/status.h"
#include "server/store/blobs/blob_files.h"
#include "server/store/s3/bucket.h"
#include "server/store/s3/object_shelf.h"

namespace towline::places {
namespace {

// Another machine's lock may not show here, and its writes show late.
constexpr absl::Duration kSharedDraftPatience = absl::Minutes(2);

std::string WithoutLastSlashes(std::string path) {
  while (path.size() > 1 && path.back() == '/') path.pop_back();
  return path;
}

}  // namespace

absl::StatusOr<std::string> ParseLocation(const std::string& value) {
  if (value == kOwnShelf) return "";
  if (absl::StartsWith(value, s3::kScheme)) {
    TOWLINE_RETURN_IF_ERROR(WithContext(s3::Bucket::Open(value).status(), "--blobs"));
    return WithoutLastSlashes(value);
  }
  // A URL that has passed through a library for paths has only one slash.
  if (value.empty() || absl::StrContains(value, ":/")) {
    return absl::InvalidArgumentError(
        absl::StrCat("--blobs takes a folder, s3://BUCKET/PREFIX or `", kOwnShelf, "`"));
  }
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::absolute(value, error);
  if (error) return SystemError(error.value(), absl::StrCat("cannot use ", value));
  return WithoutLastSlashes(folder.lexically_normal());
}

bool IsObjectStore(const Place& place) { return absl::StartsWith(place.location(), s3::kScheme); }

std::string PathOf(const Place& place) {
  return IsOwn(place) ? "the store itself" : absl::StrCat(place.location(), "/", place.id());
}

absl::Status Create(const Place& place) {
  if (IsOwn(place)) return absl::OkStatus();
  return IsObjectStore(place) ? s3::CreateShelf(PathOf(place)) : CreateFolder(PathOf(place));
}

absl::StatusOr<std::shared_ptr<BlobShelf>> OpenToRead(const Place& place,
                                                      std::shared_ptr<BlobShelf> own) {
  if (IsOwn(place)) return own;
  if (IsObjectStore(place)) return s3::OpenShelf(PathOf(place), place.id(), std::move(own));
  TOWLINE_RETURN_IF_ERROR(OpenFile(PathOf(place), O_RDONLY | O_DIRECTORY).status());
  return BlobFilesIn(PathOf(place));
}

absl::StatusOr<std::shared_ptr<BlobShelf>> Take(const Place& place, std::shared_ptr<BlobShelf> own,
                                                bool sync,
                                                absl::FunctionRef<absl::Status()> confirm) {
  // These two have the right to write through `own`.
  TOWLINE_ASSIGN_OR_RETURN(std::shared_ptr<BlobShelf> shelf, OpenToRead(place, std::move(own)));
  if (IsOwn(place) || IsObjectStore(place)) return shelf;
  return TakeBlobFiles(PathOf(place), {.sync = sync, .draft_patience = kSharedDraftPatience},
                       confirm);
}

absl::Status Remove(const Place& place, std::shared_ptr<BlobShelf> own,
                    absl::FunctionRef<absl::Status()> confirm) {
  const absl::StatusOr<std::shared_ptr<BlobShelf>> shelf =
      Take(place, std::move(own), /*sync=*/true, confirm);
  if (!shelf.ok()) return absl::IsNotFound(shelf.status()) ? absl::OkStatus() : shelf.status();
  TOWLINE_RETURN_IF_ERROR(EraseBlobs(**shelf));
  if (IsOwn(place)) return absl::OkStatus();
  return IsObjectStore(place) ? s3::RemoveShelf(PathOf(place)) : RemoveFolder(PathOf(place));
}

absl::StatusOr<std::vector<v1::BlobRef>> ListBlobs(BlobShelf& shelf) {
  TOWLINE_ASSIGN_OR_RETURN(std::vector<v1::BlobRef> blobs, shelf.List());
  std::erase_if(
      blobs, [](const v1::BlobRef& blob) { return blob.sha256().size() != Sha256::kDigestBytes; });
  return blobs;
}

absl::Status EraseBlobs(BlobShelf& shelf) {
  TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::BlobRef> blobs, ListBlobs(shelf));
  for (const v1::BlobRef& blob : blobs) TOWLINE_RETURN_IF_ERROR(shelf.Erase(blob.sha256()));
  return shelf.SyncErasures();
}

absl::Status CopyBlob(const v1::BlobRef& blob, BlobShelf& source, BlobShelf& target) {
  const std::string name = "the blob " + absl::BytesToHexString(blob.sha256());
  const auto of_target = [](const absl::Status& status) {
    const bool blames_blob = absl::IsNotFound(status) || absl::IsDataLoss(status);
    return blames_blob ? absl::UnavailableError(status.message()) : status;
  };
  const auto begun = target.Begin(blob.size_bytes());
  TOWLINE_RETURN_IF_ERROR(of_target(begun.status()));
  const auto& draft = *begun;
  Sha256 hash;
  uint64_t offset = 0;
  while (offset < blob.size_bytes()) {
    const absl::StatusOr<std::string> piece = source.Read(blob, offset, 4 * kBlobPieceBytes);
    if (!piece.ok()) return WithContext(piece.status(), name);
    if (piece->empty()) break;
    TOWLINE_RETURN_IF_ERROR(of_target(draft->Append(*piece)));
    hash.Add(*piece);
    offset += piece->size();
  }
  const bool is_intact =
      IsRandomName(blob.sha256()) ? offset == blob.size_bytes() : hash.Finish() == blob.sha256();
  return is_intact ? of_target(draft->Install(blob)) : absl::DataLossError(name + " is damaged");
}

}  // namespace towline::places
