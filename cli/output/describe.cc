#include "cli/output/describe.h"

#include <map>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "cli/shell/terminal.h"
#include "common/text.h"
#include "common/time.h"

namespace towline::cli {
namespace {

using Json = nlohmann::ordered_json;

// `name` is empty for a value from a newer coordinator.
std::string EnumName(absl::string_view name, absl::string_view prefix) {
  return name.empty() ? "unknown" : absl::AsciiStrToLower(absl::StripPrefix(name, prefix));
}

void SetBytes(Json& object, const std::string& name, const std::string& bytes) {
  if (IsUtf8(bytes)) {
    object[name] = bytes;
  } else {
    object[name + "_base64"] = absl::Base64Escape(bytes);
  }
}

std::string Time(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone());
}

std::string Time(const google::protobuf::Timestamp& time) { return Time(FromProto(time)); }

Json JsonList(const google::protobuf::RepeatedPtrField<std::string>& list) {
  return std::vector<std::string>(list.begin(), list.end());
}

template <typename T>
Json Sorted(const google::protobuf::Map<std::string, T>& map) {
  return std::map<std::string, T>(map.begin(), map.end());
}

void SetPacket(Json& object, const Packet& packet) {
  SetBytes(object, "data", packet.data());
  if (!packet.type().empty()) object["type"] = packet.type();
  if (!packet.metadata().empty()) object["metadata"] = Sorted(packet.metadata());
  if (packet.has_timestamp()) object["timestamp"] = Time(packet.timestamp());
}

void SetFailure(Json& object, const v1::Failure& failure) {
  object["reason"] = ReasonName(failure.reason());
  object["message"] = failure.message();
  object["stack_trace"] = failure.stack_trace();
}

void SetCounts(Json& object, const v1::TaskCounts& counts) {
  object["total"] = counts.total();
  object["waiting"] = counts.waiting();
  object["running"] = counts.running();
  object["succeeded"] = counts.succeeded();
  object["failed"] = counts.failed();
  object["cancelled"] = counts.cancelled();
}

std::string Line(const Json& object) {
  return object.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string Age(const google::protobuf::Timestamp& time) {
  return ShortDuration(absl::Now() - FromProto(time));
}

std::string ReasonName(v1::FailureReason reason) {
  return EnumName(v1::FailureReason_Name(reason), "FAILURE_REASON_");
}

std::string StateName(v1::WorkerState state) {
  return EnumName(v1::WorkerState_Name(state), "WORKER_STATE_");
}

std::string StateName(const v1::TaskCounts& counts) {
  if (counts.running() > 0) return "running";
  if (counts.waiting() > 0) return "waiting";
  if (counts.failed() > 0) return "failed";
  return counts.cancelled() > 0 ? "cancelled" : "succeeded";
}

std::string StateName(const v1::QueueInfo& queue) {
  if (queue.closed()) return queue.waiting() + queue.leased() > 0 ? "closed" : "ended";
  return queue.blocked_puts() > 0 ? "full" : "open";
}

std::string ToJson(const TaskRecord& task) {
  Json object;
  if (task.group != nullptr) object["group"] = *task.group;
  object["index"] = task.index;
  if (task.item != nullptr) SetBytes(object, "item", *task.item);
  object["ok"] = task.failure == nullptr;
  if (task.command.has_value()) {
    object["exit_code"] = task.command->exit_code();
    object["signal"] = task.command->signal();
    SetBytes(object, "stdout", task.command->stdout_data());
    SetBytes(object, "stderr", task.command->stderr_data());
  }
  if (task.output.has_value()) SetBytes(object, "output", *task.output);
  if (task.last_error_line.has_value()) SetBytes(object, "last_error_line", *task.last_error_line);
  if (task.failure != nullptr) SetFailure(object, *task.failure);
  if (task.execution != nullptr) {
    object["worker"] = task.execution->worker();
    object["attempts"] = task.execution->attempts();
    object["run_seconds"] = absl::ToDoubleSeconds(FromProto(task.execution->run_time()));
  }
  return Line(object);
}

std::string DescribeExpiry(const v1::GroupInfo& group) {
  return absl::StrCat("the group `", group.name(), "` expired at ",
                      FormatUtc(FromProto(group.predecessor_expire_time())));
}

std::string ToJson(const v1::GroupInfo& group) {
  Json object;
  object["name"] = group.name();
  object["id"] = group.id();
  object["state"] = StateName(group.counts());
  object["first_index"] = group.first_index();
  SetCounts(object, group.counts());
  for (const auto& [title, counts] :
       std::map<std::string, v1::TaskCounts>(group.titles().begin(), group.titles().end())) {
    SetCounts(object["titles"][title], counts);
  }
  object["waiting_reasons"] = JsonList(group.waiting_reasons());
  object["durable"] = group.durable();
  object["create_time"] = Time(group.create_time());
  if (group.has_finish_time()) object["finish_time"] = Time(group.finish_time());
  return Line(object);
}

std::string ToJson(const v1::WorkerInfo& worker) {
  Json object;
  object["name"] = worker.name();
  object["state"] = StateName(worker.state());
  object["state_detail"] = worker.state_detail();
  object["slots"] = worker.slots();
  object["held"] = worker.held();
  object["succeeded"] = worker.succeeded();
  object["failed"] = worker.failed();
  object["handlers"] = JsonList(worker.handlers());
  object["labels"] = Sorted(worker.labels());
  object["resources"] = Sorted(worker.resources());
  object["resources_in_use"] = Sorted(worker.resources_in_use());
  object["join_time"] = Time(worker.join_time());
  return Line(object);
}

std::string ToJson(const Event<>& event, const v1::EventCursor& cursor) {
  Json object;
  object["topic"] = event.topic();
  object["number"] = event.number();
  SetPacket(object, event.value());
  object["publish_time"] = Time(event.publish_time());
  object["cursor"] = absl::StrCat(cursor.position(), ":", cursor.origin());
  return Line(object);
}

std::string ToJson(const v1::QueueInfo& queue) {
  const v1::QueueOptions& options = queue.options();
  Json object;
  object["name"] = queue.name();
  object["state"] = StateName(queue);
  object["waiting"] = queue.waiting();
  object["waiting_bytes"] = queue.waiting_bytes();
  object["leased"] = queue.leased();
  object["put"] = queue.put();
  object["dropped"] = queue.dropped();
  object["dead"] = queue.dead();
  object["consumers"] = queue.consumers();
  object["finished_writers"] = queue.finished_writers();
  object["writers"] = options.writers();
  object["durable"] = options.durable();
  object["max_items"] = options.max_items();
  object["max_bytes"] = options.max_bytes();
  object["drop_oldest"] = options.drop_oldest();
  object["max_losses"] = options.max_losses();
  object["dead_letter_queue"] = options.dead_letter_queue();
  if (options.has_keep()) object["keep_seconds"] = absl::ToDoubleSeconds(FromProto(options.keep()));
  return Line(object);
}

std::string ToJson(const Item& item) {
  Json object;
  object["number"] = item.number;
  object["ok"] = item.failure == nullptr;
  if (item.packet) SetPacket(object, *item.packet);
  if (item.failure != nullptr) SetFailure(object, *item.failure);
  object["losses"] = item.losses;
  return Line(object);
}

absl::StatusOr<v1::EventCursor> ParseCursor(const std::string& text) {
  const size_t colon = text.find(':');
  uint64_t position = 0;
  uint64_t origin = 0;
  if (colon == std::string::npos || !absl::SimpleAtoi(text.substr(0, colon), &position) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &origin)) {
    return absl::InvalidArgumentError(
        absl::StrCat("`", text, "` is no cursor; take one from the output of `listen --json`"));
  }
  v1::EventCursor cursor;
  cursor.set_position(position);
  cursor.set_origin(origin);
  return cursor;
}

}  // namespace towline::cli
