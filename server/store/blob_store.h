#ifndef TOWLINE_SERVER_STORE_BLOB_STORE_H_
#define TOWLINE_SERVER_STORE_BLOB_STORE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/file.h"
#include "common/sha256.h"
#include "towline/v1/blob.pb.h"

namespace towline {

// Blobs as files, each named by its digest, apart from the database so that a large one delays no
// commit. Statuses are as in blob.proto. List and Read are thread-safe; other callers take turns.
class BlobStore {
 public:
  // An upload that gets no piece for this long can be dropped.
  static constexpr absl::Duration kUploadPatience = absl::Minutes(10);

  // Creates the folder if need be, and removes unfinished uploads. `sync` is as for the Store.
  static absl::StatusOr<std::unique_ptr<BlobStore>> Open(const std::string& folder, bool sync);

  absl::StatusOr<std::vector<v1::BlobRef>> List() const;
  absl::StatusOr<std::string> Read(const v1::ReadBlobRequest& request) const;

  absl::Status Write(const v1::WriteBlobRequest& request, absl::Time now);
  void Erase(const std::string& digest);
  void DropIdleUploads(absl::Time now);

 private:
  struct Upload {
    std::string path;
    FileDescriptor file;
    Sha256 hash;
    uint64_t size_bytes = 0;
    absl::Time last_time;
  };
  using Uploads = std::map<std::string, Upload>;

  BlobStore(std::string folder, bool sync) : folder_(std::move(folder)), sync_(sync) {}

  std::string PathOf(const std::string& digest) const;
  absl::StatusOr<Uploads::iterator> Begin(const std::string& upload_id, absl::Time now);
  absl::Status Append(Upload& upload, const v1::WriteBlobRequest& request) const;
  absl::Status Install(Upload& upload, const v1::BlobRef& blob);
  Uploads::iterator Drop(Uploads::iterator upload);

  const std::string folder_;
  const bool sync_;
  Uploads uploads_;
  uint64_t uploads_begun_ = 0;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_BLOB_STORE_H_
