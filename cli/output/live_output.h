#ifndef TOWLINE_CLI_OUTPUT_LIVE_OUTPUT_H_
#define TOWLINE_CLI_OUTPUT_LIVE_OUTPUT_H_

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/output/printer.h"
#include "client/client.h"
#include "towline/v1/command.pb.h"

namespace towline::cli {

struct LiveOptions {
  // Where chunks are missing: go on after them, and say so. Otherwise the rest of that stream waits
  // for the result, so that no byte is lost.
  bool skip_gaps = false;

  // Hold back a line until it is whole, or 1 MiB long.
  bool whole_lines = true;

  // Which running tasks to print. The item may be null.
  std::function<bool(uint64_t index, const CommandItem* item)> wanted;
};

// Prints the OutputChunks of a group's commands, and tells how much of each result they have
// covered, so that nothing is printed twice. Not thread-safe.
class LiveOutput {
 public:
  // `client` and `printer` must outlive it.
  LiveOutput(Client& client, Printer& printer, LiveOptions options);

  // Subscribes for all tasks, or for one. With `from_start` it begins with what is kept.
  absl::Status Listen(uint64_t group_id, std::optional<uint64_t> index, bool from_start);
  bool is_listening() const { return events_.has_value(); }

  // Prints chunks that have arrived, without waiting for more.
  absl::Status Drain();

  // For chunks from another source: makes Add accept those of a task, from `generation` on.
  void Follow(uint64_t index, uint32_t generation, const CommandItem* item);
  bool follows(uint64_t index) const { return tasks_.contains(index); }
  absl::Status Add(const v1::OutputChunk& chunk);

  // Forgets a task, and returns how much of its `output` has been printed. What was held back of
  // other runs is printed now.
  absl::StatusOr<Shown> Finish(uint64_t index, const Packet& output);

 private:
  struct Cursor {
    uint64_t offset = 0;  // Of the end of `held`.
    std::string held;
    bool waits_for_result = false;
  };

  struct Task {
    uint32_t generation = 0;
    std::string name;
    std::string tag;
    std::map<uint64_t, std::array<Cursor, 2>> runs;
  };

  absl::Status Discover(uint64_t index);
  absl::Status Release(uint64_t index, Task& task);

  Client& client_;
  Printer& printer_;
  const LiveOptions options_;
  uint64_t group_id_ = 0;
  std::optional<Subscription<v1::OutputChunk>> events_;
  absl::flat_hash_map<uint64_t, Task> tasks_;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_OUTPUT_LIVE_OUTPUT_H_
