#include "server/core/base/blob_table.h"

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
  Blob& blob = blobs_.at(digest);
  if (--blob.users > 0) return;
  if (blob.size_bytes.has_value()) unused_.push_back(digest);
  blobs_.erase(digest);
}

void PageBlobs::Add(BlobTable& table, size_t place, const std::string& digest) {
  table.AddUser(digests_.emplace(place, digest)->second);
}

void PageBlobs::Remove(BlobTable& table, size_t place) {
  if (const auto entry = digests_.extract(place)) table.RemoveUser(entry.mapped());
}

void PageBlobs::RemoveAll(BlobTable& table) {
  for (const auto& [place, digest] : std::exchange(digests_, {})) table.RemoveUser(digest);
}

}  // namespace towline::core
