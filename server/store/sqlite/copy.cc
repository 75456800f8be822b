#include "server/store/sqlite/copy.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <map>
#include <memory>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/sha256.h"
#include "common/status.h"
#include "server/store/sqlite/data_folder.h"
#include "server/store/sqlite/folder_owner.h"
#include "server/store/sqlite/sqlite_store.h"

namespace towline {
namespace {

constexpr size_t kTransactionBytes = 16 * kMiB;

// Leaves the target with nothing but kUnfinishedCopyRow.
absl::Status Claim(Store& store, BlobShelf& blobs) {
  core::Transaction claim{.puts = {{.id = kUnfinishedCopyRow}}};
  bool unfinished = false;
  TOWLINE_RETURN_IF_ERROR(store.Scan([&](const core::Row& row) {
    if (row.id == kUnfinishedCopyRow) {
      unfinished = true;
      return absl::OkStatus();
    }
    claim.erases.push_back(row.id);
    return unfinished ? absl::OkStatus()
                      : absl::AlreadyExistsError(
                            "the target already holds a coordinator's state; choose an empty one");
  }));
  TOWLINE_RETURN_IF_ERROR(store.Commit(claim));
  TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::BlobRef> stale, blobs.List());
  for (const v1::BlobRef& blob : stale) blobs.Erase(blob.sha256());
  return absl::OkStatus();
}

// Gives each blob a second name in `links`, under which it stays if the coordinator deletes it, and
// adds it to `linked`, by its digest.
absl::Status LinkBlobs(const std::string& folder, const std::string& links,
                       std::map<std::string, v1::BlobRef>& linked) {
  TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::BlobRef> blobs,
                           BlobFilesIn(BlobsPath(folder))->List());
  for (const v1::BlobRef& blob : blobs) {
    if (linked.contains(blob.sha256())) continue;
    const std::string name = "/" + absl::BytesToHexString(blob.sha256());
    if (link((BlobsPath(folder) + name).c_str(), (links + name).c_str()) == 0) {
      linked[blob.sha256()] = blob;
    } else if (const int error = errno; error != ENOENT || !CurrentStamp(links).ok()) {
      return SystemError(error, absl::StrCat("cannot make a hard link in ", links));
    }
  }
  return absl::OkStatus();
}

absl::Status CopyRows(Store& source, Store& target, Copied& copied) {
  core::Transaction transaction;
  size_t bytes = 0;
  TOWLINE_RETURN_IF_ERROR(source.Scan([&](const core::Row& row) -> absl::Status {
    if (row.id == kUnfinishedCopyRow) {
      return absl::FailedPreconditionError("the source is itself a copy that was interrupted");
    }
    absl::StatusOr<std::string> page = source.ReadPage(row.id);
    if (!page.ok()) return WithContext(page.status(), absl::StrCat("the page of row ", row.id));
    ++copied.rows;
    copied.bytes += row.record.size() + page->size();
    bytes += sizeof(row) + row.record.size() + page->size();
    transaction.puts.emplace_back(row).page = std::make_shared<std::string>(*std::move(page));
    if (bytes < kTransactionBytes) return absl::OkStatus();
    bytes = 0;
    return target.Commit(std::exchange(transaction, {}));
  }));
  return target.Commit(transaction);
}

absl::Status CopyBlob(const v1::BlobRef& blob, BlobShelf& source, BlobShelf& target) {
  TOWLINE_ASSIGN_OR_RETURN(const auto draft, target.Begin());
  Sha256 hash;
  for (uint64_t offset = 0; offset < blob.size_bytes();) {
    TOWLINE_ASSIGN_OR_RETURN(const std::string piece, source.Read(blob, offset));
    if (piece.empty()) break;
    TOWLINE_RETURN_IF_ERROR(draft->Append(piece));
    hash.Add(piece);
    offset += piece.size();
  }
  if (hash.Finish() == blob.sha256()) return draft->Install(blob);
  return absl::DataLossError(
      absl::StrCat("the blob ", absl::BytesToHexString(blob.sha256()), " is damaged"));
}

}  // namespace

absl::Status CheckIsDataFolder(const std::string& folder) {
  std::error_code error;
  if (std::filesystem::exists(DatabasePath(folder), error)) return absl::OkStatus();
  if (error) return SystemError(error.value(), absl::StrCat("cannot read ", folder));
  return absl::NotFoundError(absl::StrCat(folder, " is no data folder: it has no towline.db"));
}

absl::StatusOr<Copied> CopyFolder(const std::string& folder, Storage& target) {
  TOWLINE_RETURN_IF_ERROR(CheckIsDataFolder(folder));
  TOWLINE_ASSIGN_OR_RETURN(const FolderCheck check, AdmitReader(folder));
  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor lock,
                           OpenFile(folder + "/copy.lock", O_RDWR | O_CREAT));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    return absl::FailedPreconditionError(absl::StrCat(folder, " is already being copied"));
  }
  TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Store> store, target.Acquire());
  TOWLINE_RETURN_IF_ERROR(Claim(*store, target.blobs()));

  const std::string links = folder + "/copy.blobs";
  const auto remove_links = [&links] {
    std::error_code ignored;
    std::filesystem::remove_all(links, ignored);
  };
  remove_links();
  const absl::Cleanup cleanup = remove_links;
  TOWLINE_RETURN_IF_ERROR(CreateFolder(links));
  // A blob that the snapshot names was there before it, or is new, and so within its grace after
  // it.
  std::map<std::string, v1::BlobRef> blobs;
  TOWLINE_RETURN_IF_ERROR(LinkBlobs(folder, links, blobs));
  TOWLINE_ASSIGN_OR_RETURN(std::unique_ptr<Store> snapshot, OpenSqliteSnapshot(folder, check));
  TOWLINE_RETURN_IF_ERROR(LinkBlobs(folder, links, blobs));

  Copied copied;
  TOWLINE_RETURN_IF_ERROR(CopyRows(*snapshot, *store, copied));
  snapshot.reset();  // The coordinator's log grows for as long as it is open.
  TOWLINE_RETURN_IF_ERROR(check());
  const std::unique_ptr<BlobShelf> linked = BlobFilesIn(links);
  for (const auto& [digest, blob] : blobs) {
    TOWLINE_RETURN_IF_ERROR(CopyBlob(blob, *linked, target.blobs()));
    ++copied.blobs;
    copied.bytes += blob.size_bytes();
  }
  TOWLINE_RETURN_IF_ERROR(store->Commit({.erases = {kUnfinishedCopyRow}}));
  return copied;
}

}  // namespace towline
