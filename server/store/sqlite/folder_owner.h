// The record of who has a data folder, and what another process can conclude from it. A lock would
// not do, since on some network filesystems each machine has locks of its own.
//
// The record is the file owner/TOKEN/record. Its owner keeps it locked, and touches it four times
// in the length of its lease.

#ifndef TOWLINE_SERVER_STORE_SQLITE_FOLDER_OWNER_H_
#define TOWLINE_SERVER_STORE_SQLITE_FOLDER_OWNER_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/file.h"

namespace towline {

struct Owner {
  bool has_ended() const { return shares_locks && !holds_lock; }

  std::string path;  // Of owner/TOKEN.
  std::string name;  // For messages.

  // Whether it ran on this kernel, or on a disk that this kernel now has to itself. Its lock then
  // tells whether it is alive.
  bool shares_locks = false;
  bool holds_lock = false;

  // Whether the record looks left over from before a reboot of this machine. Its inode would
  // not show a copy of the folder, since some filesystems number files anew on each machine.
  bool looks_left_over = false;

  absl::Duration lease;
  absl::Time touch_time;
};

inline std::string OwnersPath(const std::string& folder) { return folder + "/owner"; }
inline std::string RecordPath(const std::string& owner_path) { return owner_path + "/record"; }

// Writes this process's record into `owner_path`, and returns its lock.
absl::StatusOr<FileDescriptor> WriteOwnerRecord(const std::string& owner_path,
                                                absl::Duration lease);

// Returns an entry for each name in owner/. There are several only where a backup was restored over
// a folder. One without a record has no `name`.
absl::StatusOr<std::vector<Owner>> FindOwners(const std::string& folder);

// OK if the folder can be taken from `owner`, which may need watching for the length of its lease.
// Silence does not prove that it has ended, so that is enough only with `take_over`, or if the
// record looks left over. A refusal is FAILED_PRECONDITION, and says what to do.
absl::Status AwaitVacancy(const std::string& folder, Owner& owner, bool take_over);

// The refusal for a folder that is in use.
absl::Status FolderInUse(const std::string& folder);

// Fails from the moment when the caller must leave the database alone. It can wait for the disk.
using FolderCheck = std::function<absl::Status()>;

// For a process that reads the database beside its owner, which SQLite allows only on the owner's
// machine. This, and later the check, fail if another machine has the folder. It changes nothing.
absl::StatusOr<FolderCheck> AdmitReader(const std::string& folder);

struct FileStamp {
  bool operator==(const FileStamp&) const = default;

  uint64_t device = 0;
  uint64_t inode = 0;
  uint64_t size_bytes = 0;
  absl::Time modify_time;
};

// As the file server has it, whatever this machine has cached. NOT_FOUND if the file is gone.
absl::StatusOr<FileStamp> CurrentStamp(const std::string& path);

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_SQLITE_FOLDER_OWNER_H_
