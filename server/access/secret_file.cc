#include "server/access/secret_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/endpoint.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"

namespace towline {
namespace {

// Writes a draft, and gives it its name with `link` or `rename`.
absl::Status Publish(const std::string& path, absl::string_view content,
                     int (*give_name)(const char*, const char*)) {
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  TOWLINE_RETURN_IF_ERROR(CreateFolder(folder));
  const std::string draft = absl::StrCat(path, ".", RandomId());
  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor file, OpenFile(draft, O_WRONLY | O_CREAT | O_EXCL));
  const absl::Cleanup remove_draft = [&draft] { unlink(draft.c_str()); };
  TOWLINE_RETURN_IF_ERROR(WriteAll(file.get(), content));
  TOWLINE_RETURN_IF_ERROR(SyncPath(draft));
  if (give_name(draft.c_str(), path.c_str()) != 0 && errno != EEXIST) {
    return SystemError(errno, "cannot name it");
  }
  return SyncPath(folder.empty() ? "." : folder);
}

}  // namespace

absl::Status EnsureSecretFile(const std::string& path, absl::FunctionRef<std::string()> content) {
  if (access(path.c_str(), F_OK) == 0) return absl::OkStatus();
  return WithContext(Publish(path, content(), link), "cannot create " + path);
}

absl::Status ReplaceSecretFile(const std::string& path, absl::string_view content) {
  const absl::StatusOr<std::string> old = ReadSettingsFile(path, "file");
  if (old.ok() && *old == content) return absl::OkStatus();
  return WithContext(Publish(path, content, std::rename), "cannot write " + path);
}

}  // namespace towline
