// Groups, workers, results, events and queues as text. JSON is one object on one line, in ASCII.

#ifndef TOWLINE_CLI_OUTPUT_DESCRIBE_H_
#define TOWLINE_CLI_OUTPUT_DESCRIBE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/events.h"
#include "client/queue/item.h"
#include "towline/v1/command.pb.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::cli {

// What is known about a finished task. The pointers are not owned.
struct TaskRecord {
  const std::string* group = nullptr;
  uint64_t index = 0;
  const std::string* item = nullptr;
  const v1::Failure* failure = nullptr;
  const v1::Execution* execution = nullptr;

  // At most one of these.
  std::optional<std::string> last_error_line;
  std::optional<v1::CommandResult> command;
  std::optional<std::string> output;
};

// How long ago that was: "3m05s".
std::string Age(const google::protobuf::Timestamp& time);

// Says when the earlier group of its name expired.
std::string DescribeExpiry(const v1::GroupInfo& group);

// "timed_out", "draining".
std::string ReasonName(v1::FailureReason reason);
std::string StateName(v1::WorkerState state);

// "running" or "waiting" while tasks are unfinished, then "failed", "cancelled" or "succeeded".
std::string StateName(const v1::TaskCounts& counts);

// "open", "full" while a producer waits, "closed" while items are left, then "ended".
std::string StateName(const v1::QueueInfo& queue);

// Bytes that are not UTF-8 are in base64, under the field's name with "_base64" added.
std::string ToJson(const TaskRecord& task);
std::string ToJson(const v1::GroupInfo& group);
std::string ToJson(const v1::WorkerInfo& worker);
std::string ToJson(const v1::QueueInfo& queue);
std::string ToJson(const Item& item);
std::string ToJson(const Event<>& event, const v1::EventCursor& cursor);

// Reads the field "cursor" of that.
absl::StatusOr<v1::EventCursor> ParseCursor(const std::string& text);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_OUTPUT_DESCRIBE_H_
