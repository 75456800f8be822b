#ifndef TOWLINE_SERVER_STORE_BLOBS_DISK_ROOM_H_
#define TOWLINE_SERVER_STORE_BLOBS_DISK_ROOM_H_

#include <cstdint>
#include <deque>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace towline {

// Shares a filesystem's free room between the database, the blobs that are being written, and spare
// files. Thread-safe.
class DiskRoom {
 public:
  // `spares` is a folder on the same filesystem, or empty to keep none. None are kept where a
  // reader's mapping would not keep its lock.
  DiskRoom(std::string folder, std::string spares);

  // What blobs leave free.
  uint64_t reserved_bytes() const { return reserved_bytes_; }

  bool keeps_spares() const { return !spares_folder_.empty(); }

  // Sets room aside for `more_bytes` of a blob that will then have `blob_bytes`. UNAVAILABLE if
  // there is none now, and RESOURCE_EXHAUSTED if there never will be.
  absl::Status Claim(uint64_t more_bytes, uint64_t blob_bytes);

  // Call it once claimed bytes are written, or never will be.
  void Unclaim(uint64_t bytes);

  // Removes a file, or makes it a spare one. Nobody may be able to open it any more.
  void Recycle(const std::string& path);

  // Removes the spare files that have gone unused, or all if room is short.
  void Sweep(absl::Time now);

 private:
  struct Spare {
    std::string path;
    uint64_t size_bytes = 0;
    absl::Time expiry = absl::InfiniteFuture();  // The first sweep sets it.
  };

  uint64_t FreeBytes() const;
  bool IsShort() const { return FreeBytes() < reserved_bytes_ + max_spare_bytes_; }
  bool TryClaim(uint64_t bytes);
  bool TryKeep(const std::string& path);
  std::string TakeOldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropSpares(absl::Time until);

  const std::string folder_;
  const std::string spares_folder_;
  const uint64_t total_bytes_;
  const uint64_t reserved_bytes_;
  const uint64_t max_spare_bytes_;

  absl::Mutex mutex_;
  uint64_t claimed_bytes_ ABSL_GUARDED_BY(mutex_) = 0;

  // Oldest first. Writers take them without telling.
  std::deque<Spare> spares_ ABSL_GUARDED_BY(mutex_);
  uint64_t spare_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t spares_made_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_BLOBS_DISK_ROOM_H_
