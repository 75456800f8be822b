#ifndef TOWLINE_SERVER_STORE_SQLITE_FOLDER_LEASE_H_
#define TOWLINE_SERVER_STORE_SQLITE_FOLDER_LEASE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "common/file.h"

namespace towline {

// The right to write a data folder. It lasts until it is destroyed, or until a successor removes
// its record (folder_owner.h), and it never comes back. Thread-safe.
//
// Safety rests on no clock. A successor that cannot know that its predecessor has ended first
// removes the record, and then replaces the database's files with copies. So a commit that is
// followed by a successful Confirm is in those copies, and any later write goes to files that have
// no name any more.
class FolderLease {
 public:
  // `take_over` is as for AwaitVacancy. FAILED_PRECONDITION if another coordinator has the folder.
  static absl::StatusOr<std::unique_ptr<FolderLease>> Take(const std::string& folder,
                                                           absl::Duration length, bool take_over);

  // The database must have been closed.
  ~FolderLease();

  // OK if the lease was still this one's at some moment during the call.
  absl::Status Confirm();

  // As Storage::TenureLeft.
  absl::Duration Left();

 private:
  FolderLease(std::string folder, absl::Duration length);

  absl::Status Claim(bool must_fence);
  absl::Status FenceDatabase() const;
  void KeepTouching();

  const std::string folder_;
  const absl::Duration length_;
  const std::string token_;
  const std::string path_;  // owner/TOKEN
  FileDescriptor lock_;

  std::atomic<bool> deposed_ = false;
  std::atomic<int64_t> confirmed_nanos_ = 0;  // Since the boot.

  absl::Notification released_;
  std::thread toucher_;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_SQLITE_FOLDER_LEASE_H_
