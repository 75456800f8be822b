#ifndef TOWLINE_CLI_OUTPUT_WATCHER_H_
#define TOWLINE_CLI_OUTPUT_WATCHER_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cli/connect/connection.h"
#include "cli/job/job.h"
#include "cli/output/live_output.h"
#include "cli/output/printer.h"
#include "client/client.h"

namespace towline::cli {

// All are called on the thread of Watcher::Run. The first two are required.
struct WatchOptions {
  // The group's id, or nothing while it has not been created.
  std::function<std::optional<uint64_t>()> group_id;

  // Called once for each result, for the item that it belongs to.
  std::function<absl::StatusOr<std::optional<CommandItem>>(const Result<>&)> take_item;

  // For --line-buffer: whether the result of a running task is among those to come.
  std::function<bool(uint64_t index, const CommandItem* item)> expects;

  // Whether the group has all its tasks, so that the time left can be told.
  std::function<bool()> complete = [] { return true; };

  // Asked at every tick and after the last result: something to tell the user, or "".
  std::function<std::string()> news = [] { return ""; };

  // If set, the first failure calls it, and the group's unfinished tasks are cancelled.
  std::function<void()> fail_fast;

  // Failures that the group had before, which count only if their results are delivered.
  uint64_t earlier_failures = 0;

  // Not owned. If it is known, tasks can return only the files that it asks for.
  const Job* job = nullptr;
};

// Prints a stream of results. While it waits, it prints live output, shows progress, says why
// nothing moves, and looks out for signals and a closed pipe.
class Watcher {
 public:
  // `connection` must outlive it.
  Watcher(Connection& connection, const OutputFlags& flags, WatchOptions options);

  // Starts `worker` if the coordinator is embedded, and returns the exit status after the last
  // result. CANCELLED if a signal was caught or the output is not read.
  absl::StatusOr<int> Run(ResultStream<>& results, const LocalWorker& worker);

  const Printer& printer() const { return printer_; }

 private:
  absl::Status PrintAll(ResultStream<>& results);
  absl::Status PrintResult(const Result<>& result);
  absl::Status PrintLive();
  absl::Status PrintNews();
  void Tick(absl::Time now);
  void Observe(const v1::GroupInfo& group, absl::Time now);
  void Explain(const std::string& message, absl::Time now);
  void Halt();
  void CancelRest();
  void DrawProgress(const v1::TaskCounts& counts, absl::Time now) const;

  Connection& connection_;
  Client& client_;
  const bool line_buffer_;
  const bool progress_;
  WatchOptions options_;
  Printer printer_;
  LiveOutput live_;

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

struct GroupWatch {
  // None means all that the group has.
  std::vector<uint64_t> indices;

  bool fail_fast = false;

  // As in WatchOptions.
  const Job* job = nullptr;

  LocalWorker worker;
};

// Watcher::Run for the tasks of a named group, whose items are fetched where they are needed.
absl::StatusOr<int> WatchGroup(Connection& connection, const v1::GroupInfo& group,
                               const OutputFlags& flags, const GroupWatch& watch);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_OUTPUT_WATCHER_H_
