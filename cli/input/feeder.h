// From the input of `map` to its tasks, and from a task back to its item.

#ifndef TOWLINE_CLI_INPUT_FEEDER_H_
#define TOWLINE_CLI_INPUT_FEEDER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "cli/input/records.h"
#include "cli/shell/signals.h"

namespace towline::cli {

// Reads items on a thread of its own, and hands them on in batches: whatever can be had without
// waiting for more input. Thread-safe, but for Join.
class Feeder {
 public:
  // May take the items' contents. An error ends the input.
  using Sink = std::function<absl::Status(std::vector<CommandItem>& batch)>;

  // Begins to read, and holds the first batch until Start.
  explicit Feeder(RecordOptions options);

  // Stop, then Join.
  ~Feeder();

  // Before Start: waits for the first item, and returns nothing if the input has none. CANCELLED if
  // a signal is caught.
  absl::StatusOr<std::optional<CommandItem>> Peek() ABSL_LOCKS_EXCLUDED(mutex_);

  // `sink` and then, however the input ends, `on_end` are called on the feeder's thread.
  void Start(Sink sink, std::function<void()> on_end) ABSL_LOCKS_EXCLUDED(mutex_);

  // Takes no more items, as if the input had ended. A sink in mid-batch should ask stopped().
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);
  bool stopped() const { return stopped_; }

  // Whether every item has been handed on.
  bool complete() const { return complete_; }

  // Waits for the thread, after Start or Stop. Returns why the input ended early, unless that was
  // Stop.
  absl::Status Join();

 private:
  void Read(const RecordOptions& options) ABSL_LOCKS_EXCLUDED(mutex_);

  // Offers `first` to Peek. Returns whether Start was called, and not Stop before it.
  bool AwaitStart(absl::StatusOr<std::optional<CommandItem>> first) ABSL_LOCKS_EXCLUDED(mutex_);

  std::atomic<bool> stopped_ = false;
  std::atomic<bool> complete_ = false;
  Latch stop_;
  absl::Status status_;  // The thread's, until it is joined.

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::optional<absl::StatusOr<std::optional<CommandItem>>> first_ ABSL_GUARDED_BY(mutex_);
  bool started_ ABSL_GUARDED_BY(mutex_) = false;
  Sink sink_;  // These two do not change once `started_`.
  std::function<void()> on_end_;

  std::thread thread_;
};

// The items of a Map that have no result yet, so the Map's bounds are its own. Thread-safe.
class PendingItems {
 public:
  // Adds the item at the next place, from 0.
  void Add(CommandItem item) ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns and forgets an item.
  CommandItem Take(uint64_t position) ABSL_LOCKS_EXCLUDED(mutex_);

  // Looks through them all.
  bool Has(const CommandItem& item) const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, CommandItem> items_ ABSL_GUARDED_BY(mutex_);
  uint64_t next_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_INPUT_FEEDER_H_
