#ifndef TOWLINE_CLI_WATCHER_H_
#define TOWLINE_CLI_WATCHER_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cli/printer.h"
#include "client/client.h"

namespace towline::cli {

// Hooks for `map`. All are called on the thread of Watcher::Run, and only `group` is required.
struct WatchOptions {
  // The group, or nothing while it has not been created.
  std::function<std::optional<GroupRef>()> group;

  // Called once for each result, for the item that it belongs to.
  std::function<std::string(uint64_t position)> take_item;

  // Whether the group has all its tasks, so that the time left can be told.
  std::function<bool()> complete = [] { return true; };

  // If set, the first failure calls it, and the group's unfinished tasks are cancelled.
  std::function<void()> fail_fast;

  // Failures that the group had before, which count only if their results are delivered.
  uint64_t earlier_failures = 0;

  bool progress = false;
};

// Prints a stream of results. While it waits, it shows progress, says why nothing moves, and looks
// out for signals and a closed pipe.
class Watcher {
 public:
  // `client` and `printer` must outlive it.
  Watcher(Client& client, Printer& printer, WatchOptions options);

  // Returns after the last result. CANCELLED if a signal was caught or the output is not read.
  absl::Status Run(ResultStream<>& results);

 private:
  absl::Status PrintAll(ResultStream<>& results);
  void Tick(absl::Time now);
  void Observe(const v1::GroupInfo& group, absl::Time now);
  void Explain(const std::string& message, absl::Time now);
  void Halt();
  void CancelRest();
  std::string ProgressLine(const v1::TaskCounts& counts, absl::Time now) const;

  Client& client_;
  Printer& printer_;
  const WatchOptions options_;

  absl::Time next_poll_;
  bool halted_ = false;

  // The first and the latest count of finished tasks, and when each was first seen.
  std::optional<uint64_t> first_done_;
  absl::Time first_time_;
  uint64_t done_ = 0;
  absl::Time last_movement_;

  std::string explanation_;
  absl::Time explained_ = absl::InfinitePast();
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_WATCHER_H_
