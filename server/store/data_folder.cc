#include "server/store/data_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/status.h"

namespace towline {

absl::StatusOr<DataFolder> DataFolder::Lock(const std::string& path) {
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
  DataFolder folder(std::filesystem::absolute(path, error), *std::move(lock));
  if (error) return SystemError(error.value(), context);
  // SQLite would make its files readable by all; they take the mode of one that exists.
  if (!std::filesystem::exists(folder.database_path(), error)) {
    TOWLINE_RETURN_IF_ERROR(OpenFile(folder.database_path(), O_RDWR | O_CREAT).status());
    TOWLINE_RETURN_IF_ERROR(SyncPath(path));
  }
  return folder;
}

}  // namespace towline
