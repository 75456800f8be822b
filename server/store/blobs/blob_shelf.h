#ifndef TOWLINE_SERVER_STORE_BLOBS_BLOB_SHELF_H_
#define TOWLINE_SERVER_STORE_BLOBS_BLOB_SHELF_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "towline/v1/packet.pb.h"

namespace towline {

// Keeps the bytes of blobs, apart from the rows, so that a large one delays no commit. List and
// Read are thread-safe; other callers take turns. Digests must have the right length.
class BlobShelf {
 public:
  // A blob that is being written. It is discarded with this object, unless it was installed.
  class Draft {
   public:
    virtual ~Draft() = default;
    virtual absl::Status Append(absl::string_view data) = 0;

    // `blob` must describe what was appended. OK means durable.
    virtual absl::Status Install(const v1::BlobRef& blob) = 0;
  };

  virtual ~BlobShelf() = default;

  virtual absl::StatusOr<std::vector<v1::BlobRef>> List() = 0;

  // Returns from 1 to kBlobPieceBytes bytes at `offset`, or none at the end of the blob. NOT_FOUND
  // if there is no blob of this digest and size.
  virtual absl::StatusOr<std::string> Read(const v1::BlobRef& blob, uint64_t offset) = 0;

  // OK if the blob is there, and durable.
  virtual absl::Status Confirm(const v1::BlobRef& blob) = 0;

  virtual absl::StatusOr<std::unique_ptr<Draft>> Begin() = 0;

  // A blob that stays is found, and erased, after the next start.
  virtual void Erase(const std::string& digest) = 0;
};

// Blobs as files in `folder`, each named by its digest. This is for a reader, and touches nothing.
std::unique_ptr<BlobShelf> BlobFilesIn(std::string folder);

// The same for the writer. It creates the folder if need be, and removes unfinished drafts. No
// earlier writer can add or erase a blob from now on.
absl::StatusOr<std::unique_ptr<BlobShelf>> TakeBlobFiles(std::string folder, bool sync);

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_BLOBS_BLOB_SHELF_H_
