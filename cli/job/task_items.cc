#include "cli/job/task_items.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/job/command_tasks.h"
#include "client/command/encoding.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::cli {
namespace {

constexpr size_t kMaxNameLabelBytes = 200;
constexpr size_t kMaxTasksAhead = 1024;
constexpr absl::string_view kEllipsis = "...";

bool IsContinuation(char byte) { return (byte & 0xC0) == 0x80; }

}  // namespace

bool IsUnfinished(const v1::TaskInfo& task) {
  return task.state() == v1::TASK_STATE_WAITING || task.state() == v1::TASK_STATE_RUNNING;
}

std::string ItemLabel(const CommandItem& item, size_t max_bytes) {
  const auto add_field = [](std::string* out, const CommandItem::Field& field) {
    absl::StrAppend(out, field.name, field.name.empty() ? "" : "=", field.value);
  };
  std::string label = item.fields.empty() ? item.text : absl::StrJoin(item.fields, " ", add_field);
  if (label.size() <= max_bytes) return label;
  // Paths differ at their ends.
  size_t head = (max_bytes - kEllipsis.size()) / 2;
  size_t tail = label.size() - head;
  while (head > 0 && IsContinuation(label[head])) --head;
  while (tail < label.size() && IsContinuation(label[tail])) ++tail;
  return absl::StrCat(label.substr(0, head), kEllipsis, label.substr(tail));
}

std::string NameTask(uint64_t index, const CommandItem* item) {
  if (item == nullptr) return absl::StrCat("task ", index);
  return absl::StrCat("task ", index, " (", ItemLabel(*item, kMaxNameLabelBytes), ")");
}

absl::StatusOr<std::optional<CommandItem>> ItemOf(const v1::TaskInfo& task, Blobs& blobs) {
  if (task.handler() == kCallHandler) {
    return task.title().empty() ? std::nullopt : std::optional(CommandItem{.text = task.title()});
  }
  const Packet& input = task.input();
  if (IsCommandInput(input)) return ReadItem(input, blobs);
  const bool is_text = input.type().empty() || input.type() == "application/json" ||
                       absl::StartsWith(input.type(), "text/");
  if (!is_text || input.data().empty()) return std::nullopt;
  return CommandItem{.text = input.data()};
}

absl::StatusOr<std::optional<CommandItem>> ItemFinder::Find(uint64_t index) {
  TOWLINE_ASSIGN_OR_RETURN(const v1::TaskInfo* task, Fetch(index));
  return ItemOf(*task, client_.blobs());
}

absl::StatusOr<std::string> ItemFinder::FindTitle(uint64_t index) {
  TOWLINE_ASSIGN_OR_RETURN(const v1::TaskInfo* task, Fetch(index));
  return task->title();
}

absl::StatusOr<const v1::TaskInfo*> ItemFinder::Fetch(uint64_t index) {
  if (index < first_ || index - first_ >= tasks_.size()) {
    size_t bytes = 1;
    for (const v1::TaskInfo& task : tasks_) bytes += task.input().data().size();
    const bool in_order = index == first_ + tasks_.size();
    const size_t count = in_order ? std::min(tasks_.size() * 2, tasks_.size() * kMiB / bytes) : 1;
    TaskQuery query = {.with_input = true, .leave_blobs = true};
    query.indices.resize(std::clamp<size_t>(count, 1, kMaxTasksAhead));
    std::iota(query.indices.begin(), query.indices.end(), index);
    TOWLINE_ASSIGN_OR_RETURN(tasks_, client_.GetTasks(GroupRef::Id(group_id_), query));
    first_ = index;
  }
  return &tasks_[index - first_];
}

}  // namespace towline::cli
