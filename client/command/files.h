// Files on their way to and from a command. FilePiece in towline/v1/command.proto has the rules.

#ifndef TOWLINE_CLIENT_COMMAND_FILES_H_
#define TOWLINE_CLIENT_COMMAND_FILES_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "client/command/command_line.h"
#include "client/command/encoding.h"
#include "common/file.h"
#include "towline/v1/command.pb.h"

namespace towline {

// See CommandResult.request_places.
inline constexpr char kPlacesKey[] = "towline.places";

// Returns `path` without its empty and "." parts, which can leave "". Nothing if it could lead out
// of the folder that it starts from.
std::optional<std::string> InnerPath(absl::string_view path);

// Returns a task's Command.returns as FilePiece.path has them, or INVALID_ARGUMENT.
absl::StatusOr<std::vector<std::string>> ExpandReturns(const v1::Command& command,
                                                       const Bindings& bindings);

// Adds the file or folder `source` to `parcel`, as `target`. That is an InnerPath, and empty only
// for the content of a folder. The files are read when the parcel is.
absl::Status AddFiles(const std::string& source, const std::string& target, Parcel& parcel);

// Writes FilePieces below one folder, and nowhere else whatever they say. Files have hidden names
// until Commit, and without it they are removed. Not thread-safe.
class FileReceiver {
 public:
  // `folder` must exist. With `sync`, not even power loss leaves a part of a file under its name.
  FileReceiver(std::string folder, bool sync) : folder_(std::move(folder)), sync_(sync) {}

  FileReceiver(const FileReceiver&) = delete;
  FileReceiver& operator=(const FileReceiver&) = delete;
  ~FileReceiver();

  // After an error, make no further call.
  absl::Status Add(const v1::FilePiece& piece);
  absl::Status Commit();

  // Before Commit: withdraws each file that would replace one which is not `replaceable`. Returns
  // those of the latter that have other content, each with the time of its last change.
  absl::StatusOr<std::map<std::string, absl::Time>> Spare(
      absl::FunctionRef<bool(const std::string& path, absl::Time change_time)> replaceable);

  // Makes the folders that an InnerPath lies in.
  absl::Status MakeParents(const std::string& path) const;

 private:
  struct Staged {
    std::string path;
    std::string hidden_name;  // In the same folder. Empty once it is committed or withdrawn.
  };

  absl::StatusOr<FileDescriptor> OpenParent(absl::string_view path) const;
  absl::Status Begin(const v1::FilePiece& piece);
  absl::Status EndFile();

  const std::string folder_;
  const bool sync_;
  std::vector<Staged> staged_;
  FileDescriptor file_;  // The last of `staged_`, while more of it can come.
};

}  // namespace towline

#endif  // TOWLINE_CLIENT_COMMAND_FILES_H_
