#ifndef TOWLINE_SERVER_STORE_DATA_FOLDER_H_
#define TOWLINE_SERVER_STORE_DATA_FOLDER_H_

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "common/file.h"

namespace towline {

// The exclusive use of a coordinator's folder, until this is destroyed or the process dies.
class DataFolder {
 public:
  // Creates the folder if it is missing. FAILED_PRECONDITION if another coordinator has it.
  static absl::StatusOr<DataFolder> Lock(const std::string& path);

  std::string database_path() const { return path_ + "/towline.db"; }
  std::string blobs_path() const { return path_ + "/blobs"; }

 private:
  DataFolder(std::string path, FileDescriptor lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}

  std::string path_;
  FileDescriptor lock_;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_DATA_FOLDER_H_
