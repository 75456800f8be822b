#ifndef TOWLINE_SERVER_STORE_BLOBS_BLOB_STORE_H_
#define TOWLINE_SERVER_STORE_BLOBS_BLOB_STORE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/sha256.h"
#include "server/store/blobs/blob_shelf.h"
#include "towline/v1/blob.pb.h"

namespace towline {

// The requests of blob.proto, carried out on a shelf. Read is thread-safe; other callers take turns
// with those of the shelf.
class BlobStore {
 public:
  // An upload that gets no piece for this long can be dropped.
  static constexpr absl::Duration kUploadPatience = absl::Minutes(10);

  explicit BlobStore(BlobShelf& shelf) : shelf_(shelf) {}

  absl::StatusOr<std::string> Read(const v1::ReadBlobRequest& request) const;
  absl::Status Write(const v1::WriteBlobRequest& request, absl::Time now);
  void DropIdleUploads(absl::Time now);

 private:
  struct Upload {
    std::unique_ptr<BlobShelf::Draft> draft;
    Sha256 hash;
    uint64_t size_bytes = 0;
    absl::Time last_time;
  };

  static absl::Status Continue(Upload& upload, const v1::WriteBlobRequest& request);

  BlobShelf& shelf_;
  std::map<std::string, Upload> uploads_;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_BLOBS_BLOB_STORE_H_
