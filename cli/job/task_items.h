// Which item a task works on, and how people are told.

#ifndef TOWLINE_CLI_JOB_TASK_ITEMS_H_
#define TOWLINE_CLI_JOB_TASK_ITEMS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/client.h"
#include "client/command/command_line.h"

namespace towline::cli {

// The type of the input that `submit` gives a command. It is the command's text, which the worker
// ignores, and by which the task is named.
inline constexpr char kSubmittedCommandType[] = "text/x-shellscript";

// The handler of a Python Executor's calls, whose inputs and outputs are pickles.
inline constexpr char kCallHandler[] = "towline.python";

bool IsUnfinished(const v1::TaskInfo& task);

inline const CommandItem* OrNull(const std::optional<CommandItem>& item) {
  return item.has_value() ? &*item : nullptr;
}

// An item's text or, of a record, "lr=0.1 seed=2". Past `max_bytes` its middle is left out.
std::string ItemLabel(const CommandItem& item, size_t max_bytes = SIZE_MAX);

// "task 3 (b.txt)". `item` may be null.
std::string NameTask(uint64_t index, const CommandItem* item);

// Returns the item of a task that was fetched `with_input` and `leave_blobs`, or nothing if it has
// none that people could read. A Python call's title stands for its item.
absl::StatusOr<std::optional<CommandItem>> ItemOf(const v1::TaskInfo& task, Blobs& blobs);

// Fetches the items of a group's tasks. While it is asked for them in order it reads ahead, by up
// to 1,024 tasks or about a MiB. Not thread-safe.
class ItemFinder {
 public:
  // `client` must outlive it.
  ItemFinder(Client& client, uint64_t group_id) : client_(client), group_id_(group_id) {}

  // As ItemOf.
  absl::StatusOr<std::optional<CommandItem>> Find(uint64_t index);

  // TaskOptions.title.
  absl::StatusOr<std::string> FindTitle(uint64_t index);

 private:
  absl::StatusOr<const v1::TaskInfo*> Fetch(uint64_t index);

  Client& client_;
  const uint64_t group_id_;
  uint64_t first_ = 0;
  std::vector<v1::TaskInfo> tasks_;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_JOB_TASK_ITEMS_H_
