#include "server/store/sqlite/data_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/status.h"
#include "server/store/sqlite/folder_lease.h"
#include "server/store/sqlite/folder_owner.h"
#include "server/store/sqlite/sqlite_store.h"
#include "server/store/storage.h"

namespace towline {
namespace {

class FolderStorage final : public Storage {
 public:
  FolderStorage(std::string path, bool sync, FileDescriptor lock,
                std::unique_ptr<FolderLease> lease, std::unique_ptr<BlobShelf> blobs)
      : path_(std::move(path)),
        sync_(sync),
        lock_(std::move(lock)),
        lease_(std::move(lease)),
        blobs_(std::move(blobs)) {}

  absl::StatusOr<std::unique_ptr<Store>> Acquire() override {
    return OpenSqliteStore(path_, sync_, [this] { return lease_->Confirm(); });
  }

  absl::Duration TenureLeft() const override { return lease_->Left(); }
  BlobShelf& blobs() override { return *blobs_; }

 private:
  const std::string path_;
  const bool sync_;
  const FileDescriptor lock_;
  const std::unique_ptr<FolderLease> lease_;
  const std::unique_ptr<BlobShelf> blobs_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Storage>> OpenFolderStorage(const std::string& path,
                                                           const FolderOptions& options) {
  if (path.empty()) return absl::InvalidArgumentError("no data folder is named");
  const std::string context = absl::StrCat("cannot use the data folder ", path);
  TOWLINE_RETURN_IF_ERROR(WithContext(CreateFolder(path), context));
  // Where locks are shared this refuses at once, and keeps out a release that knows no lease.
  absl::StatusOr<FileDescriptor> lock = OpenFile(path + "/lock", O_RDWR | O_CREAT);
  if (!lock.ok()) return WithContext(lock.status(), context);
  if (flock(lock->get(), LOCK_EX | LOCK_NB) != 0) {
    return errno == EWOULDBLOCK ? FolderInUse(path) : SystemError(errno, context);
  }
  // Absolute, so that it outlasts a change of the working folder, and SQLite takes it for no URI.
  std::error_code error;
  const std::string folder = std::filesystem::absolute(path, error);
  if (error) return SystemError(error.value(), context);
  TOWLINE_ASSIGN_OR_RETURN(auto lease, FolderLease::Take(folder, options.lease, options.take_over));
  // SQLite would make its files readable by all; they take the mode of one that exists.
  if (!std::filesystem::exists(DatabasePath(folder), error)) {
    TOWLINE_RETURN_IF_ERROR(OpenFile(DatabasePath(folder), O_RDWR | O_CREAT).status());
    TOWLINE_RETURN_IF_ERROR(SyncPath(folder));
  }
  TOWLINE_RETURN_IF_ERROR(lease->Confirm());
  TOWLINE_ASSIGN_OR_RETURN(auto blobs, TakeBlobFiles(BlobsPath(folder), options.sync));
  return std::make_unique<FolderStorage>(folder, options.sync, *std::move(lock), std::move(lease),
                                         std::move(blobs));
}

}  // namespace towline
