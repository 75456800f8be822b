#include "server/core/blob_table.h"

namespace towline::core {

bool BlobTable::Contains(const v1::BlobRef& blob) const {
  const auto found = blobs_.find(blob.sha256());
  return found != blobs_.end() && found->second.size_bytes == blob.size_bytes();
}

void BlobTable::Keep(const v1::BlobRef& blob, absl::Time time) {
  Blob& entry = blobs_[blob.sha256()];
  entry.size_bytes = blob.size_bytes();
  // The grace period counts as one user.
  if (!entry.grace.pending()) ++entry.users;
  entry.grace = timers_.At(time, [this, digest = blob.sha256()] { RemoveUserNow(digest); });
}

void BlobTable::RemoveUser(const std::string& digest) {
  // Until the erasure is durable, a crash can bring the row back.
  journal_.After(journal_.latest(), [this, digest] { RemoveUserNow(digest); });
}

void BlobTable::RemoveUserNow(const std::string& digest) {
  if (--blobs_.at(digest).users > 0) return;
  blobs_.erase(digest);
  unused_.push_back(digest);
}

}  // namespace towline::core
