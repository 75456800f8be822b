#include "server/store/sqlite/folder_owner.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <map>
#include <system_error>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/endpoint.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/store/storage.h"

namespace towline {
namespace {

using Record = std::map<std::string, std::string>;

constexpr size_t kMaxRecordBytes = 4 * kKiB;
constexpr absl::Duration kWatchInterval = absl::Milliseconds(50);

// Some filesystems keep times in whole seconds.
constexpr absl::Duration kCoarsestFileTime = absl::Seconds(1);

// Whether only one machine at a time can mount the filesystem. One that is not known is shared.
bool IsOnLocalDisk(const FileDescriptor& file) {
  constexpr uint32_t kZfs = 0x2FC12FC1;
  constexpr std::array<uint32_t, 7> kLocal = {BTRFS_SUPER_MAGIC,
                                              EXT4_SUPER_MAGIC,
                                              F2FS_SUPER_MAGIC,
                                              OVERLAYFS_SUPER_MAGIC,
                                              TMPFS_MAGIC,
                                              XFS_SUPER_MAGIC,
                                              kZfs};
  struct statfs filesystem{};
  return fstatfs(file.get(), &filesystem) == 0 &&
         absl::c_linear_search(kLocal, static_cast<uint32_t>(filesystem.f_type));
}

// How this process sees itself and a record's file.
Record Describe(const FileDescriptor& file, const FileStamp& state) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return {{"host", HostName()},
          {"process", absl::StrCat(getpid())},
          {"boot", boot},
          {"disk", IsOnLocalDisk(file) ? "local" : "shared"},
          {"device", absl::StrCat(state.device)}};
}

absl::StatusOr<Owner> ReadOwner(const std::string& path) {
  const absl::StatusOr<FileStamp> state = CurrentStamp(RecordPath(path));
  const absl::StatusOr<FileDescriptor> file =
      state.ok() ? OpenFile(RecordPath(path), O_RDONLY) : state.status();
  if (absl::IsNotFound(file.status())) return Owner{.path = path};
  TOWLINE_RETURN_IF_ERROR(file.status());
  TOWLINE_ASSIGN_OR_RETURN(const std::string text, ReadAt(file->get(), 0, kMaxRecordBytes));
  // Power loss can leave it empty, which reads as a record that is left over.
  Record theirs;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    theirs.insert(
        std::pair<std::string, std::string>(absl::StrSplit(line, absl::MaxSplits('=', 1))));
  }
  Record ours = Describe(*file, *state);
  const auto same = [&](const char* key) { return !ours[key].empty() && ours[key] == theirs[key]; };
  absl::Duration lease = kDefaultLease;
  absl::ParseDuration(theirs["lease"], &lease);
  return Owner{
      .path = path,
      .name = absl::CHexEscape(absl::StrCat("process ", theirs["process"], " on ", theirs["host"])),
      .shares_locks = (same("boot") && same("device")) || (same("disk") && ours["disk"] == "local"),
      .holds_lock = flock(file->get(), LOCK_SH | LOCK_NB) != 0,
      .looks_left_over = same("host") || text.empty(),
      .lease = std::clamp(lease, kShortestLease, kLongestLease),
      .touch_time = state->modify_time};
}

absl::Status InUseBy(const std::string& folder, const Owner& owner) {
  return absl::FailedPreconditionError(absl::StrCat(
      "another coordinator is using the data folder ", folder,
      owner.name.empty() ? "" : absl::StrCat(" (", owner.name, ")"),
      owner.name.empty() || owner.shares_locks
          ? "; stop it, or choose another"
          : "; run this command on that machine, stop that process, or choose another folder"));
}

}  // namespace

absl::StatusOr<FileStamp> CurrentStamp(const std::string& path) {
  struct statx file{};
  int error = 0;
  if (statx(AT_FDCWD, path.c_str(), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &file) != 0) {
    error = errno == ESTALE || errno == ENOTDIR ? ENOENT : errno;
  } else if (file.stx_nlink == 0) {
    error = ENOENT;  // Only this machine's cache still has the name.
  }
  if (error != 0) return SystemError(error, absl::StrCat("cannot read ", path));
  return FileStamp{.device = makedev(file.stx_dev_major, file.stx_dev_minor),
                   .inode = file.stx_ino,
                   .size_bytes = file.stx_size,
                   .modify_time = absl::FromUnixSeconds(file.stx_mtime.tv_sec) +
                                  absl::Nanoseconds(file.stx_mtime.tv_nsec)};
}

absl::StatusOr<FileDescriptor> WriteOwnerRecord(const std::string& owner_path,
                                                absl::Duration lease) {
  const std::string path = RecordPath(owner_path);
  TOWLINE_ASSIGN_OR_RETURN(FileDescriptor file, OpenFile(path, O_WRONLY | O_CREAT));
  TOWLINE_ASSIGN_OR_RETURN(const FileStamp state, CurrentStamp(path));
  Record record = Describe(file, state);
  record["lease"] = absl::FormatDuration(lease);
  TOWLINE_RETURN_IF_ERROR(WithContext(
      WriteAll(file.get(), absl::StrJoin(record, "\n", absl::PairFormatter("=")) + "\n"), path));
  file.Close();  // NFS sends it to the server now.
  TOWLINE_ASSIGN_OR_RETURN(file, OpenFile(path, O_RDWR));
  if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) return file;
  return SystemError(errno, absl::StrCat("cannot lock ", path));
}

absl::StatusOr<std::vector<Owner>> FindOwners(const std::string& folder) {
  std::vector<Owner> owners;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(OwnersPath(folder), error), end;
       !error && entry != end; entry.increment(error)) {
    TOWLINE_ASSIGN_OR_RETURN(owners.emplace_back(), ReadOwner(entry->path()));
  }
  if (!error || error == std::errc::no_such_file_or_directory) return owners;
  return SystemError(error.value(), absl::StrCat("cannot list ", OwnersPath(folder)));
}

absl::Status AwaitVacancy(const std::string& folder, Owner& owner, bool take_over) {
  const absl::Time touch_time = owner.touch_time;
  // No two clocks are compared. And only the pauses count, since a file server that keeps this
  // process waiting does the same to the owner.
  for (absl::Duration watched; watched < owner.lease + kCoarsestFileTime;
       watched += kWatchInterval) {
    if (owner.name.empty() || owner.has_ended()) return absl::OkStatus();
    if (owner.touch_time != touch_time) return InUseBy(folder, owner);
    absl::SleepFor(kWatchInterval);
    TOWLINE_ASSIGN_OR_RETURN(owner, ReadOwner(owner.path));
  }
  if (owner.holds_lock) return InUseBy(folder, owner);
  if (owner.name.empty() || take_over || owner.looks_left_over) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the data folder ", folder, " belongs to ", owner.name, ", which has been silent since ",
      absl::FormatTime("%Y-%m-%d %H:%M:%S %Z", touch_time, absl::LocalTimeZone()),
      " and may only be suspended. To take the folder over, run `towline serve` or `towline map` "
      "on it, or delete ",
      OwnersPath(folder)));
}

absl::Status FolderInUse(const std::string& folder) {
  const absl::StatusOr<std::vector<Owner>> owners = FindOwners(folder);
  return InUseBy(folder, owners.ok() && !owners->empty() ? owners->front() : Owner());
}

absl::StatusOr<FolderCheck> AdmitReader(const std::string& folder) {
  TOWLINE_ASSIGN_OR_RETURN(std::vector<Owner> earlier, FindOwners(folder));
  std::map<std::string, absl::Time> silent;
  for (Owner& owner : earlier) {
    if (owner.shares_locks) continue;
    TOWLINE_RETURN_IF_ERROR(AwaitVacancy(folder, owner, /*take_over=*/false));
    silent[owner.path] = owner.touch_time;
  }
  return [folder, silent]() -> absl::Status {
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<Owner> owners, FindOwners(folder));
    for (const Owner& owner : owners) {
      const bool is_silent =
          silent.contains(owner.path) && silent.at(owner.path) == owner.touch_time;
      if (!owner.name.empty() && !owner.shares_locks && !is_silent) return InUseBy(folder, owner);
    }
    return absl::OkStatus();
  };
}

}  // namespace towline
