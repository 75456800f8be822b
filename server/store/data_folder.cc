#include "server/store/data_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/status.h"
#include "server/store/sqlite_store.h"
#include "server/store/storage.h"

namespace towline {
namespace {

class FolderStorage final : public Storage {
 public:
  FolderStorage(std::string path, FileDescriptor lock, bool sync)
      : path_(std::move(path)),
        lock_(std::move(lock)),
        sync_(sync),
        blobs_(BlobFilesIn(BlobsPath(path_), sync)) {}

  absl::StatusOr<std::unique_ptr<Store>> Acquire() override {
    return OpenSqliteStore(DatabasePath(path_), sync_);
  }

  absl::Duration TenureLeft() const override { return absl::InfiniteDuration(); }
  BlobShelf& blobs() override { return *blobs_; }

 private:
  const std::string path_;
  const FileDescriptor lock_;
  const bool sync_;
  const std::unique_ptr<BlobShelf> blobs_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Storage>> OpenFolderStorage(const std::string& path, bool sync) {
  if (path.empty()) return absl::InvalidArgumentError("no data folder is named");
  const std::string context = absl::StrCat("cannot use the data folder ", path);
  TOWLINE_RETURN_IF_ERROR(WithContext(CreateFolder(path), context));
  absl::StatusOr<FileDescriptor> lock = OpenFile(path + "/lock", O_RDWR | O_CREAT);
  if (!lock.ok()) return WithContext(lock.status(), context);
  if (flock(lock->get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return SystemError(errno, context);
    return absl::FailedPreconditionError(absl::StrCat(
        "another coordinator is using the data folder ", path, "; stop it, or choose another"));
  }
  // Absolute, so that it outlasts a change of the working folder, and SQLite takes it for no URI.
  std::error_code error;
  const std::string folder = std::filesystem::absolute(path, error);
  if (error) return SystemError(error.value(), context);
  // SQLite would make its files readable by all; they take the mode of one that exists.
  if (!std::filesystem::exists(DatabasePath(folder), error)) {
    TOWLINE_RETURN_IF_ERROR(OpenFile(DatabasePath(folder), O_RDWR | O_CREAT).status());
    TOWLINE_RETURN_IF_ERROR(SyncPath(folder));
  }
  TOWLINE_RETURN_IF_ERROR(PrepareBlobFiles(BlobsPath(folder)));
  return std::make_unique<FolderStorage>(folder, *std::move(lock), sync);
}

}  // namespace towline
