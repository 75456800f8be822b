#include "client/command/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <system_error>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace towline {
namespace {

constexpr size_t kMaxPathBytes = 4095;
constexpr mode_t kPermissions = 0777;

// The folders that are being walked, by device and inode.
using Ancestors = std::vector<std::pair<dev_t, ino_t>>;

std::string LastPart(const std::string& path) { return path.substr(path.rfind('/') + 1); }

// Sorted, so that the same files always make the same bytes.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error); !error && entry != end(entry);
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) return SystemError(error.value(), path);
  std::ranges::sort(names);
  return names;
}

// NOLINTNEXTLINE(misc-no-recursion): the length of a path bounds it.
absl::Status Walk(const std::string& source, const std::string& target, Ancestors& ancestors,
                  Parcel& parcel) {
  struct stat file = {};
  if (stat(source.c_str(), &file) != 0 || access(source.c_str(), R_OK) != 0) {
    return SystemError(errno, source);
  }
  v1::FilePiece first;
  first.set_path(target);
  first.set_mode(file.st_mode & kPermissions);
  if (S_ISREG(file.st_mode)) {
    if (parcel.size_bytes() + file.st_size > kMaxBlobBytes) {
      return absl::ResourceExhaustedError(absl::StrCat(source, ": a task's files are at most ",
                                                       kMaxBlobBytes / kMiB / kKiB, " GiB in all"));
    }
    // It is opened for each read, so that any number of files can wait here.
    const auto read = [path = std::make_shared<const std::string>(source)](
                          uint64_t offset, size_t size) -> absl::StatusOr<std::string> {
      TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor opened, OpenFile(*path, O_RDONLY | O_NONBLOCK));
      return ReadAt(opened.get(), offset, size);
    };
    parcel.AddFile(first, file.st_size, read);
    return absl::OkStatus();
  }
  if (!S_ISDIR(file.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat(source, ": it is neither a file nor a folder"));
  }
  if (absl::c_linear_search(ancestors, std::pair(file.st_dev, file.st_ino))) {
    return absl::InvalidArgumentError(absl::StrCat(source, ": it links to a folder that it is in"));
  }
  first.set_is_folder(true);
  if (!target.empty()) parcel.AddFile(first, 0, nullptr);
  TOWLINE_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(source));
  ancestors.emplace_back(file.st_dev, file.st_ino);
  for (const std::string& name : names) {
    TOWLINE_RETURN_IF_ERROR(Walk(absl::StrCat(source, "/", name),
                                 absl::StrCat(target, target.empty() ? "" : "/", name), ancestors,
                                 parcel));
  }
  ancestors.pop_back();
  return absl::OkStatus();
}

// Returns 0 if there is no such entry.
mode_t TypeOf(const FileDescriptor& folder, const std::string& name) {
  struct stat file = {};
  const bool found = fstatat(folder.get(), name.c_str(), &file, AT_SYMLINK_NOFOLLOW) == 0;
  return found ? file.st_mode & S_IFMT : 0;
}

// Of two files in one folder. False if either cannot be read.
bool SameContent(const FileDescriptor& folder, const std::string& a, const std::string& b) {
  constexpr int kFlags = O_RDONLY | O_NONBLOCK | O_CLOEXEC;
  const FileDescriptor first(openat(folder.get(), a.c_str(), kFlags));
  const FileDescriptor second(openat(folder.get(), b.c_str(), kFlags));
  for (uint64_t offset = 0;; offset += kFilePieceBytes) {
    const absl::StatusOr<std::string> piece = ReadAt(first.get(), offset, kFilePieceBytes);
    if (!piece.ok() || piece != ReadAt(second.get(), offset, kFilePieceBytes)) return false;
    if (piece->size() < kFilePieceBytes) return true;
  }
}

// Opens a folder in `parent`, and makes it if it is missing. `path` is for messages.
absl::StatusOr<FileDescriptor> Descend(const FileDescriptor& parent, const std::string& name,
                                       mode_t mode, absl::string_view path) {
  if (mkdirat(parent.get(), name.c_str(), mode | S_IRWXU) == 0 || errno == EEXIST) {
    FileDescriptor folder(
        openat(parent.get(), name.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    if (folder.is_open()) return folder;
  }
  const int error = errno;
  if (TypeOf(parent, name) != S_IFLNK)
    return SystemError(error, absl::StrCat("cannot make ", path));
  return absl::PermissionDeniedError(
      absl::StrCat("cannot make ", path, ": `", name,
                   "` is a symbolic link, which could lead out of the folder"));
}

}  // namespace

std::optional<std::string> InnerPath(absl::string_view path) {
  if (absl::StartsWith(path, "/") || absl::StrContains(path, '\0')) return std::nullopt;
  std::vector<absl::string_view> parts = absl::StrSplit(path, '/', absl::SkipEmpty());
  if (absl::c_linear_search(parts, "..")) return std::nullopt;
  std::erase(parts, ".");
  return absl::StrJoin(parts, "/");
}

absl::StatusOr<std::vector<std::string>> ExpandReturns(const v1::Command& command,
                                                       const Bindings& bindings) {
  std::vector<std::string> paths;
  for (std::string path : command.returns()) {
    if (!command.literal()) {
      TOWLINE_ASSIGN_OR_RETURN(path, ExpandWord(path, bindings));
    }
    paths.push_back(InnerPath(path).value_or(""));
    if (paths.back().empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("cannot return `", path,
                       "`: it must lie inside the task's folder, with no leading / and no .."));
    }
  }
  return paths;
}

absl::Status AddFiles(const std::string& source, const std::string& target, Parcel& parcel) {
  Ancestors ancestors;
  return Walk(source, target, ancestors, parcel);
}

FileReceiver::~FileReceiver() {
  for (const Staged& file : staged_) {
    if (file.hidden_name.empty()) continue;
    const absl::StatusOr<FileDescriptor> parent = OpenParent(file.path);
    if (parent.ok()) unlinkat(parent->get(), file.hidden_name.c_str(), 0);
  }
}

absl::Status FileReceiver::Add(const v1::FilePiece& piece) {
  if (!piece.path().empty()) {
    TOWLINE_RETURN_IF_ERROR(EndFile());
    TOWLINE_RETURN_IF_ERROR(Begin(piece));
  }
  if (piece.data().empty()) return absl::OkStatus();
  if (!file_.is_open()) return absl::InvalidArgumentError("a FilePiece has data, but no file");
  return WithContext(WriteAll(file_.get(), piece.data()), staged_.back().path);
}

absl::Status FileReceiver::Begin(const v1::FilePiece& piece) {
  const std::string& path = piece.path();
  if (path.size() > kMaxPathBytes || InnerPath(path) != path) {
    return absl::PermissionDeniedError(absl::StrCat("the path `", ToUtf8(path, kMaxNameBytes),
                                                    "` is refused: it must lie inside the folder"));
  }
  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor parent, OpenParent(path));
  const mode_t mode = piece.mode() & kPermissions;
  if (piece.is_folder()) return Descend(parent, LastPart(path), mode, path).status();
  if (TypeOf(parent, LastPart(path)) == S_IFDIR) {
    return SystemError(EISDIR, absl::StrCat("cannot make ", path));
  }
  std::string hidden_name = ".towline-" + RandomId();
  file_ = FileDescriptor(
      openat(parent.get(), hidden_name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file_.is_open()) return SystemError(errno, absl::StrCat("cannot make ", path));
  staged_.push_back({path, std::move(hidden_name)});
  return absl::OkStatus();
}

absl::Status FileReceiver::EndFile() {
  if (file_.is_open() && sync_ && fdatasync(file_.get()) != 0) {
    return SystemError(errno, absl::StrCat("cannot write ", staged_.back().path));
  }
  file_.Close();
  return absl::OkStatus();
}

absl::StatusOr<std::map<std::string, absl::Time>> FileReceiver::Spare(
    absl::FunctionRef<bool(const std::string& path, absl::Time change_time)> replaceable) {
  TOWLINE_RETURN_IF_ERROR(EndFile());
  std::map<std::string, absl::Time> different;
  for (Staged& file : staged_) {
    TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor parent, OpenParent(file.path));
    const std::string name = LastPart(file.path);
    struct stat there = {};
    if (fstatat(parent.get(), name.c_str(), &there, AT_SYMLINK_NOFOLLOW) != 0) continue;
    // Unlike its time of modification, nothing can set this back.
    const absl::Time changed = absl::TimeFromTimespec(there.st_ctim);
    if (replaceable(file.path, changed)) continue;
    if (!SameContent(parent, name, file.hidden_name)) different[file.path] = changed;
    unlinkat(parent.get(), std::exchange(file.hidden_name, "").c_str(), 0);
  }
  return different;
}

absl::Status FileReceiver::Commit() {
  TOWLINE_RETURN_IF_ERROR(EndFile());
  for (Staged& file : staged_) {
    if (file.hidden_name.empty()) continue;
    TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor parent, OpenParent(file.path));
    // This replaces a symbolic link, and does not follow it.
    if (renameat(parent.get(), file.hidden_name.c_str(), parent.get(),
                 LastPart(file.path).c_str()) != 0) {
      return SystemError(errno, absl::StrCat("cannot make ", file.path));
    }
    file.hidden_name.clear();
  }
  staged_.clear();
  return absl::OkStatus();
}

absl::Status FileReceiver::MakeParents(const std::string& path) const {
  return OpenParent(path).status();
}

absl::StatusOr<FileDescriptor> FileReceiver::OpenParent(absl::string_view path) const {
  TOWLINE_ASSIGN_OR_RETURN(FileDescriptor folder, OpenFile(folder_, O_PATH | O_DIRECTORY));
  std::vector<std::string> parts = absl::StrSplit(path, '/');
  parts.pop_back();
  for (const std::string& name : parts) {
    TOWLINE_ASSIGN_OR_RETURN(folder, Descend(folder, name, kPermissions, path));
  }
  return folder;
}

}  // namespace towline
