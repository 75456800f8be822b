#ifndef TOWLINE_WORKER_RUNTIME_SHARED_CACHE_H_
#define TOWLINE_WORKER_RUNTIME_SHARED_CACHE_H_

#include <cstdint>
#include <list>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/blobs.h"
#include "client/codec.h"

namespace towline::internal {

// Shared packets that came as blobs, so that each is fetched once and not once per task. It keeps
// the latest one whatever its size, and others while all fit in `max_bytes`. Thread-safe.
class SharedCache {
 public:
  // `blobs` must outlive the cache.
  SharedCache(Blobs& blobs, uint64_t max_bytes) : blobs_(blobs), max_bytes_(max_bytes) {}

  // Returns `reference` with its data in place of its blob. Callers that want the same packet at
  // once share one download.
  absl::StatusOr<std::shared_ptr<const Packet>> Get(const Packet& reference);

  // Forgets what has been neither asked for since the last call, nor is in use.
  void DropUnused();

 private:
  struct Entry;

  std::shared_ptr<Entry> FindOrAdd(const Packet& reference);

  Blobs& blobs_;
  const uint64_t max_bytes_;

  absl::Mutex mutex_;
  std::list<std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mutex_);  // Latest first.
};

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_RUNTIME_SHARED_CACHE_H_
