#include "server/store/blobs/disk_room.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/limits.h"

namespace towline {
namespace {

constexpr uint64_t kMostReservedBytes = 64 * kMiB;
constexpr uint64_t kMostSpareBytes = 1024 * kMiB;
constexpr size_t kMostSpares = 256;
constexpr absl::Duration kSpareLifetime = absl::Seconds(2);

struct Space {
  uint64_t total_bytes = UINT64_MAX / 2;
  uint64_t free_bytes = UINT64_MAX / 2;
};

// A filesystem that does not tell has room until a write fails.
Space SpaceOf(const std::string& folder) {
  struct statvfs disk = {};
  if (statvfs(folder.c_str(), &disk) != 0 || disk.f_blocks == 0) return {};
  // Without the blocks that are kept for root.
  const uint64_t blocks = disk.f_blocks - disk.f_bfree + disk.f_bavail;
  return {blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize};
}

// The size of a file that has no reader and no other name, or else 0.
uint64_t ReusableBytes(const std::string& path) {
  const absl::StatusOr<FileDescriptor> file = OpenFile(path, O_RDWR);
  struct stat info = {};
  const bool reusable = file.ok() && flock(file->get(), LOCK_EX | LOCK_NB) == 0 &&
                        fstat(file->get(), &info) == 0 && info.st_nlink == 1;
  // A process that is just being started has a copy of the descriptor, and would keep the lock.
  if (file.ok()) flock(file->get(), LOCK_UN);
  return reusable ? info.st_size : 0;
}

}  // namespace

DiskRoom::DiskRoom(std::string folder, std::string spares)
    : folder_(std::move(folder)),
      spares_folder_(internal::WhatMappingKeeps(folder_) == internal::MappingKeeps::kContentAndLock
                         ? std::move(spares)
                         : ""),
      total_bytes_(SpaceOf(folder_).total_bytes),
      reserved_bytes_(std::min(kMostReservedBytes, total_bytes_ / 10)),
      max_spare_bytes_(std::min(kMostSpareBytes, total_bytes_ / 8)) {}

uint64_t DiskRoom::FreeBytes() const { return SpaceOf(folder_).free_bytes; }

absl::Status DiskRoom::Claim(uint64_t more_bytes, uint64_t blob_bytes) {
  if (TryClaim(more_bytes)) return absl::OkStatus();
  // The filesystem may have grown since the start.
  if (const uint64_t total = SpaceOf(folder_).total_bytes; blob_bytes + reserved_bytes_ > total) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a blob of ", blob_bytes, " bytes will never fit: the filesystem of ", folder_,
                     " has ", total, ", of which ", reserved_bytes_, " are kept free"));
  }
  DropSpares(absl::InfiniteFuture());
  if (TryClaim(more_bytes)) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("the disk of ", folder_, " has no room for a blob of ", blob_bytes, " bytes"));
}

bool DiskRoom::TryClaim(uint64_t bytes) {
  const uint64_t free_bytes = FreeBytes();
  const absl::MutexLock lock(&mutex_);
  if (free_bytes < reserved_bytes_ + claimed_bytes_ + bytes) return false;
  claimed_bytes_ += bytes;
  return true;
}

void DiskRoom::Unclaim(uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  claimed_bytes_ -= bytes;
}

void DiskRoom::Recycle(const std::string& path) {
  if (!keeps_spares() || IsShort() || !TryKeep(path)) unlink(path.c_str());
}

bool DiskRoom::TryKeep(const std::string& path) {
  const uint64_t size_bytes = ReusableBytes(path);
  if (size_bytes == 0 || size_bytes > max_spare_bytes_) return false;
  const absl::MutexLock lock(&mutex_);
  const auto fits = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return spares_.size() < kMostSpares && spare_bytes_ + size_bytes <= max_spare_bytes_;
  };
  if (!fits()) {
    std::erase_if(spares_,
                  [](const Spare& spare) { return access(spare.path.c_str(), F_OK) != 0; });
    spare_bytes_ = 0;
    for (const Spare& spare : spares_) spare_bytes_ += spare.size_bytes;
  }
  // The next blobs are likelier to be of this size than of the oldest's.
  while (!fits()) unlink(TakeOldest().c_str());
  std::string spare = absl::StrCat(spares_folder_, "/", size_bytes, ".", ++spares_made_);
  if (rename(path.c_str(), spare.c_str()) != 0) return false;
  spares_.push_back({std::move(spare), size_bytes});
  spare_bytes_ += size_bytes;
  return true;
}

std::string DiskRoom::TakeOldest() {
  Spare oldest = std::move(spares_.front());
  spares_.pop_front();
  spare_bytes_ -= oldest.size_bytes;
  return std::move(oldest.path);
}

void DiskRoom::Sweep(absl::Time now) {
  if (!keeps_spares()) return;
  DropSpares(IsShort() ? absl::InfiniteFuture() : now);
  const absl::MutexLock lock(&mutex_);
  for (Spare& spare : spares_) spare.expiry = std::min(spare.expiry, now + kSpareLifetime);
}

void DiskRoom::DropSpares(absl::Time until) {
  std::vector<std::string> paths;
  mutex_.Lock();
  while (!spares_.empty() && spares_.front().expiry <= until) paths.push_back(TakeOldest());
  mutex_.Unlock();
  for (const std::string& path : paths) unlink(path.c_str());
}

}  // namespace towline
