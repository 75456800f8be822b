#include "server/store/sqlite/folder_lease.h"

#include <fcntl.h>
#include <glog/logging.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "server/store/boot_clock.h"
#include "server/store/sqlite/data_folder.h"
#include "server/store/sqlite/folder_owner.h"

namespace towline {
namespace {

// Where an owner makes its copies of the database. It exists until they are in place.
std::string CopiesPath(const std::string& owner_path) { return owner_path + "/copies"; }

std::string LogPath(const std::string& folder) { return DatabasePath(folder) + "-wal"; }

absl::StatusOr<std::array<FileStamp, 2>> StateOfDatabase(const std::string& folder) {
  TOWLINE_ASSIGN_OR_RETURN(const FileStamp database, CurrentStamp(DatabasePath(folder)));
  TOWLINE_ASSIGN_OR_RETURN(const FileStamp log, CurrentStamp(LogPath(folder)));
  return std::array{database, log};
}

absl::Status CopyDurably(const std::string& from, const std::string& to) {
  std::error_code error;
  std::filesystem::copy_file(from, to, std::filesystem::copy_options::overwrite_existing, error);
  if (!error) return SyncPath(to);
  return SystemError(error.value(),
                     absl::StrCat("cannot copy ", from, " out of its last owner's reach"));
}

}  // namespace

FolderLease::FolderLease(std::string folder, absl::Duration length)
    : folder_(std::move(folder)),
      length_(length),
      token_(RandomId()),
      path_(absl::StrCat(OwnersPath(folder_), "/", token_)) {}

absl::StatusOr<std::unique_ptr<FolderLease>> FolderLease::Take(const std::string& folder,
                                                               absl::Duration length,
                                                               bool take_over) {
  TOWLINE_ASSIGN_OR_RETURN(std::vector<Owner> owners, FindOwners(folder));
  // A record that is missing may have been deleted while its owner runs.
  bool must_fence = owners.empty();
  for (Owner& owner : owners) {
    TOWLINE_RETURN_IF_ERROR(AwaitVacancy(folder, owner, take_over));
    must_fence |= !owner.has_ended() || CurrentStamp(CopiesPath(owner.path)).ok();
  }
  for (const Owner& owner : owners) {
    LOG_IF(WARNING, !owner.name.empty() && !owner.has_ended())
        << "Taking " << folder << " over from " << owner.name << ", which is silent";
    TOWLINE_RETURN_IF_ERROR(RemoveFolder(owner.path));
  }
  auto lease = absl::WrapUnique(new FolderLease(folder, length));
  TOWLINE_RETURN_IF_ERROR(lease->Claim(must_fence));
  lease->toucher_ = std::thread(&FolderLease::KeepTouching, lease.get());
  if (must_fence) TOWLINE_RETURN_IF_ERROR(lease->FenceDatabase());
  return lease;
}

// A folder can be renamed only onto one that is empty or missing, so one of several claims wins.
// It does not wait for the disk, since no owner outlives its machine.
absl::Status FolderLease::Claim(bool must_fence) {
  const std::string claim = absl::StrCat(OwnersPath(folder_), ".", token_);
  const std::string mine = absl::StrCat(claim, "/", token_);
  const absl::Cleanup remove_claim = [&claim] { RemoveFolder(claim).IgnoreError(); };
  TOWLINE_RETURN_IF_ERROR(MakeFolder(claim));
  TOWLINE_RETURN_IF_ERROR(MakeFolder(mine));
  if (must_fence) TOWLINE_RETURN_IF_ERROR(MakeFolder(CopiesPath(mine)));
  TOWLINE_ASSIGN_OR_RETURN(FileDescriptor lock, WriteOwnerRecord(mine, length_));
  if (rename(claim.c_str(), OwnersPath(folder_).c_str()) != 0) {
    if (errno == ENOTEMPTY || errno == EEXIST) return FolderInUse(folder_);
    return SystemError(errno, absl::StrCat("cannot create ", OwnersPath(folder_)));
  }
  lock_ = std::move(lock);
  return absl::OkStatus();
}

absl::Status FolderLease::FenceDatabase() const {
  // The predecessor may finish the one write that it has begun, which spoils a copy or two.
  constexpr int kMostCopies = 5;
  const std::string copies = CopiesPath(path_);
  for (int copy = 0; copy < kMostCopies; ++copy) {
    const absl::StatusOr<std::array<FileStamp, 2>> before = StateOfDatabase(folder_);
    // There is a log for as long as anybody has the database open.
    if (absl::IsNotFound(before.status())) return RemoveFolder(copies);
    TOWLINE_RETURN_IF_ERROR(before.status());
    absl::Status copied = CopyDurably(DatabasePath(folder_), DatabasePath(copies));
    copied.Update(CopyDurably(LogPath(folder_), LogPath(copies)));
    if (StateOfDatabase(folder_) != before) continue;
    TOWLINE_RETURN_IF_ERROR(copied);
    // Each copy equals its original, so a crash between the two does no harm.
    if (rename(DatabasePath(copies).c_str(), DatabasePath(folder_).c_str()) != 0 ||
        rename(LogPath(copies).c_str(), LogPath(folder_).c_str()) != 0 ||
        (unlink((DatabasePath(folder_) + "-shm").c_str()) != 0 && errno != ENOENT)) {
      return SystemError(errno, absl::StrCat("cannot replace ", DatabasePath(folder_)));
    }
    TOWLINE_RETURN_IF_ERROR(SyncPath(folder_));
    return RemoveFolder(copies);
  }
  return FolderInUse(folder_);
}

FolderLease::~FolderLease() {
  released_.Notify();
  if (toucher_.joinable()) toucher_.join();
  lock_.Close();  // NFS cannot remove a folder that has an open file.
  RemoveFolder(path_).IgnoreError();
  rmdir(OwnersPath(folder_).c_str());
}

absl::Status FolderLease::Confirm() {
  if (!deposed_) {
    const int64_t now_nanos = NanosSinceBoot();
    const absl::Status status = CurrentStamp(RecordPath(path_)).status();
    if (status.ok()) confirmed_nanos_ = now_nanos;
    if (!absl::IsNotFound(status)) return status;
    deposed_ = true;
  }
  return absl::AbortedError(absl::StrCat("the data folder ", folder_,
                                         " was taken over by another coordinator, or removed"));
}

absl::Duration FolderLease::Left() {
  // A process that wakes from a freeze goes on as before, unless it was deposed meanwhile.
  if (absl::Nanoseconds(NanosSinceBoot() - confirmed_nanos_) > length_) Confirm().IgnoreError();
  return deposed_ ? absl::ZeroDuration() : length_;
}

void FolderLease::KeepTouching() {
  while (!released_.WaitForNotificationWithTimeout(length_ / 4)) {
    utimensat(AT_FDCWD, RecordPath(path_).c_str(), /*times=*/nullptr, 0);
    Confirm().IgnoreError();
  }
}

}  // namespace towline
