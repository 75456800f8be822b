#ifndef TOWLINE_SERVER_CORE_BLOB_TABLE_H_
#define TOWLINE_SERVER_CORE_BLOB_TABLE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/core/journal.h"
#include "server/core/timers.h"
#include "towline/v1/packet.pb.h"

namespace towline::core {

// Knows which blobs exist and how many rows name each, and says when one can be deleted.
class BlobTable {
 public:
  BlobTable(Journal& journal, Timers& timers) : journal_(journal), timers_(timers) {}

  bool Contains(const v1::BlobRef& blob) const;

  // Fails with FAILED_PRECONDITION if the packet names a blob that is not there.
  absl::Status CheckPresent(const v1::Packet& packet) const {
    if (!packet.has_blob() || Contains(packet.blob())) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "a packet names a blob that the coordinator does not have; write it first");
  }

  // Notes that the blob exists, and keeps it until `time` even if nothing names it.
  void Keep(const v1::BlobRef& blob, absl::Time time);

  void AddUser(const std::string& digest) { ++blobs_[digest].users; }

  // Call it after erasing the row that named the blob.
  void RemoveUser(const std::string& digest);

  std::vector<std::string> TakeUnused() { return std::exchange(unused_, {}); }

 private:
  struct Blob {
    // Absent if a row names the blob but its file is gone.
    std::optional<uint64_t> size_bytes;
    uint64_t users = 0;
    Timers::Handle grace;
  };

  void RemoveUserNow(const std::string& digest);

  Journal& journal_;
  Timers& timers_;
  absl::flat_hash_map<std::string, Blob> blobs_;
  std::vector<std::string> unused_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_BLOB_TABLE_H_
