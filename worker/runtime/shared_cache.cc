#include "worker/runtime/shared_cache.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "common/status.h"
#include "google/protobuf/util/message_differencer.h"

namespace towline::internal {
namespace {

constexpr size_t kMaxEntries = 64;

}  // namespace

struct SharedCache::Entry {
  explicit Entry(const Packet& from) : reference(from), packet(from) {}

  const Packet reference;
  bool asked_for = true;  // Guarded by the cache's mutex.

  absl::Mutex download;
  Packet packet;  // Changes only under `download`, and only while it names a blob.
};

absl::StatusOr<std::shared_ptr<const Packet>> SharedCache::Get(const Packet& reference) {
  const std::shared_ptr<Entry> entry = FindOrAdd(reference);
  const absl::MutexLock lock(&entry->download);
  TOWLINE_RETURN_IF_ERROR(blobs_.Inflate(entry->packet));
  return std::shared_ptr<const Packet>(entry, &entry->packet);
}

std::shared_ptr<SharedCache::Entry> SharedCache::FindOrAdd(const Packet& reference) {
  const absl::MutexLock lock(&mutex_);
  const auto found = absl::c_find_if(entries_, [&](const std::shared_ptr<Entry>& entry) {
    return entry->reference.blob().sha256() == reference.blob().sha256() &&
           google::protobuf::util::MessageDifferencer::Equals(entry->reference, reference);
  });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
    entries_.front()->asked_for = true;
    return entries_.front();
  }

  // Dropping an entry that a task is using would free nothing.
  uint64_t bytes = reference.blob().size_bytes();
  size_t count = 1;
  entries_.remove_if([&](const std::shared_ptr<Entry>& entry) {
    bytes += entry->reference.blob().size_bytes();
    return (++count > kMaxEntries || bytes > max_bytes_) && entry.use_count() == 1;
  });
  return entries_.emplace_front(std::make_shared<Entry>(reference));
}

void SharedCache::DropUnused() {
  const absl::MutexLock lock(&mutex_);
  entries_.remove_if([](const std::shared_ptr<Entry>& entry) {
    return !std::exchange(entry->asked_for, false) && entry.use_count() == 1;
  });
}

}  // namespace towline::internal
