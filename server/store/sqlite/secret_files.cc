#include "server/store/sqlite/secret_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/status.h"

namespace towline {

absl::StatusOr<std::vector<core::RowId>> SecretFiles::List() const {
  std::vector<core::RowId> rows;
  std::error_code error;
  for (std::filesystem::directory_iterator file(folder_, error), end; !error && file != end;
       file.increment(error)) {
    core::RowId row = 0;
    if (absl::SimpleAtoi(file->path().filename().string(), &row)) rows.push_back(row);
  }
  if (!error || error == std::errc::no_such_file_or_directory) return rows;
  return SystemError(error.value(), absl::StrCat("cannot list ", folder_));
}

absl::StatusOr<std::string> SecretFiles::Read(core::RowId row) const {
  const absl::StatusOr<FileDescriptor> file = OpenFile(PathOf(row), O_RDONLY);
  if (absl::IsNotFound(file.status())) return "";
  TOWLINE_RETURN_IF_ERROR(file.status());
  const off_t size_bytes = lseek(file->get(), 0, SEEK_END);
  if (size_bytes < 0) return SystemError(errno, absl::StrCat("cannot read ", PathOf(row)));
  return ReadAt(file->get(), 0, size_bytes);
}

absl::Status SecretFiles::Write(const std::vector<core::Row>& rows) {
  bool written = false;
  for (const core::Row& row : rows) {
    if (!row.secret) continue;
    if (!std::exchange(written, true)) TOWLINE_RETURN_IF_ERROR(CreateFolder(folder_));
    const std::string path = PathOf(row.id);
    TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor file,
                             OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC));
    TOWLINE_RETURN_IF_ERROR(WithContext(WriteAll(file.get(), row.record), path));
    if (sync_ && fsync(file.get()) != 0) return SystemError(errno, "cannot sync " + path);
  }
  return written && sync_ ? SyncPath(folder_) : absl::OkStatus();
}

absl::Status SecretFiles::Erase(const std::vector<core::RowId>& rows) {
  bool erased = false;
  for (const core::RowId row : rows) {
    const std::string path = PathOf(row);
    if (unlink(path.c_str()) == 0) {
      erased = true;
    } else if (errno != ENOENT) {
      return SystemError(errno, absl::StrCat("cannot remove ", path));
    }
  }
  return erased && sync_ ? SyncPath(folder_) : absl::OkStatus();
}

std::string SecretFiles::PathOf(core::RowId row) const { return absl::StrCat(folder_, "/", row); }

}  // namespace towline
