// Making tasks of the items on stdin.

#ifndef TOWLINE_CLI_FEEDER_H_
#define TOWLINE_CLI_FEEDER_H_

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "cli/items.h"
#include "cli/signals.h"
#include "client/client.h"

namespace towline::cli {

// Pushes the items into a Map from a thread of its own, and finishes the Map at the end of the
// input or at its first error. It remembers each item until its result is there, so the Map's
// bounds are its own. Thread-safe.
class Feeder {
 public:
  // `stream` must outlive it. With `keyed`, items find the tasks that the group has for them.
  Feeder(MapStream<>& stream, Separator separator, bool keyed);

  // Cancels the stream.
  ~Feeder();

  // Takes no more items, as if the input had ended.
  void Stop();

  // Returns and forgets the item at a place in the input, from 0.
  std::string TakeItem(uint64_t position) ABSL_LOCKS_EXCLUDED(mutex_);

  bool ended() const ABSL_LOCKS_EXCLUDED(mutex_);

  // Why the input ended early, unless that was Stop. Final once the stream has ended.
  absl::Status status() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void Feed(Separator separator, bool keyed) ABSL_LOCKS_EXCLUDED(mutex_);

  MapStream<>& stream_;
  std::atomic<bool> stopped_ = false;
  Latch stop_;

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, std::string> items_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> end_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

// Adds the items to a named group by their keys, and returns their number once all are durable.
// The items before an error in the input are added too.
absl::StatusOr<uint64_t> EnqueueItems(Client& client, const GroupRef& group,
                                      const std::string& handler, SubmitOptions options,
                                      Separator separator);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_FEEDER_H_
