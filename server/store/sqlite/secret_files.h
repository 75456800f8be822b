#ifndef TOWLINE_SERVER_STORE_SQLITE_SECRET_FILES_H_
#define TOWLINE_SERVER_STORE_SQLITE_SECRET_FILES_H_

#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/row.h"

namespace towline {

// The records of secret rows, each in a file that is named by its id. SQLite leaves copies of what
// it deletes in its pages and its log, so it never sees them. The database says which of the files
// count: write a file before the commit that puts its row, and erase it after the one that erases.
class SecretFiles {
 public:
  // The folder is made when it is first needed. With `sync`, every change is durable.
  SecretFiles(std::string folder, bool sync) : folder_(std::move(folder)), sync_(sync) {}

  absl::StatusOr<std::vector<core::RowId>> List() const;

  // A file that is missing reads as empty, which its row's checksum then reports.
  absl::StatusOr<std::string> Read(core::RowId row) const;

  // Writes those of `rows` that are secret.
  absl::Status Write(const std::vector<core::Row>& rows);

  absl::Status Erase(const std::vector<core::RowId>& rows);

 private:
  std::string PathOf(core::RowId row) const;

  const std::string folder_;
  const bool sync_;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_SQLITE_SECRET_FILES_H_
