#include "server/web/api.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/endpoint.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "google/protobuf/util/json_util.h"
#include "server/web/excerpts.h"

namespace towline::web {
namespace {

using core::Monitor;

constexpr uint64_t kMaxPageSize = 100;
constexpr size_t kTasksPerPage = 20;
constexpr size_t kExcerptBytes = 64 * kKiB;
constexpr size_t kBriefExcerptBytes = 512;

// Marks a place among the finished groups.
constexpr char kFinishedMark[] = "f";

// That of command.proto.
constexpr char kExecHandler[] = "towline.exec";

absl::StatusOr<std::string> NamespaceOf(const Request& request) {
  std::string name_space = request.Parameter("namespace", kDefaultNamespace);
  TOWLINE_RETURN_IF_ERROR(ValidateNamespace(name_space));
  return name_space;
}

absl::StatusOr<uint64_t> ParseNumber(absl::string_view text, absl::string_view name) {
  uint64_t number = 0;
  if (absl::SimpleAtoi(text, &number)) return number;
  return absl::InvalidArgumentError(absl::StrCat("`", name, "` must be a whole number"));
}

absl::StatusOr<uint64_t> NumberOf(const Request& request, absl::string_view name,
                                  absl::string_view if_absent = "") {
  return ParseNumber(request.Parameter(name, if_absent), name);
}

absl::StatusOr<uint64_t> PageSizeOf(const Request& request) {
  TOWLINE_ASSIGN_OR_RETURN(const uint64_t size, NumberOf(request, "size", "50"));
  return std::clamp<uint64_t>(size, 1, kMaxPageSize);
}

// Protobuf renamed this option in version 5.26.
void PrintDefaultValues(auto& options) {
  if constexpr (requires { options.always_print_primitive_fields; }) {
    options.always_print_primitive_fields = true;
  } else {
    options.always_print_fields_with_no_presence = true;
  }
}

// Fields have the names of the .proto, and 64-bit numbers are strings.
Json DescribeMessage(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  PrintDefaultValues(options);
  std::string text;
  if (!google::protobuf::util::MessageToJsonString(message, &text, options).ok()) return {};
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return json.is_discarded() ? Json() : std::move(json);
}

Json DescribeEach(const auto& range, auto describe) {
  Json array = Json::array();
  absl::c_transform(range, std::back_inserter(array), describe);
  return array;
}

template <typename Listing, typename Query>
absl::StatusOr<Json> List(EngineView& engine, const Request& request,
                          Listing (Monitor::*list)(const std::string&, const Query&) const) {
  TOWLINE_ASSIGN_OR_RETURN(const std::string name_space, NamespaceOf(request));
  TOWLINE_ASSIGN_OR_RETURN(const uint64_t size, PageSizeOf(request));
  Query query;
  query.set_page_size(size);
  query.set_page_token(request.Parameter("page"));
  TOWLINE_ASSIGN_OR_RETURN(const Listing listing, engine.Get<Listing>([&](const Monitor& monitor) {
    return (monitor.*list)(name_space, query);
  }));
  return DescribeMessage(listing);
}

Json MeanSeconds(const core::Histogram& histogram) {
  if (histogram.count() == 0) return {};
  return histogram.sum_nanos / static_cast<double>(histogram.count()) / core::Histogram::kSecond;
}

Json DescribeHandler(const core::HandlerFigures& figures) {
  return Json::object({{"name", figures.handler},
                       {"waiting", figures.waiting},
                       {"running", figures.running},
                       {"slots", figures.slots},
                       {"succeeded", figures.succeeded()},
                       {"failed", figures.failed()},
                       {"retries", absl::c_accumulate(figures.retries, uint64_t{0})},
                       {"mean_run_seconds", MeanSeconds(figures.run_time)},
                       {"mean_latency_seconds", MeanSeconds(figures.latency)}});
}

Json DescribePoint(const History::Point& point) {
  const auto seconds = static_cast<double>(point.seconds);
  return Json::object({{"time", point.end_time},
                       {"succeeded", static_cast<double>(point.succeeded) / seconds},
                       {"failed", static_cast<double>(point.failed) / seconds},
                       {"waiting", point.most_waiting}});
}

}  // namespace

absl::StatusOr<Json> Api::Status(const Request& /*request*/) const {
  TOWLINE_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                           engine_.Get<std::vector<std::string>>(&Monitor::ListNamespaces));
  return Json::object({{"now_millis", absl::ToUnixMillis(absl::Now())}, {"namespaces", names}});
}

absl::StatusOr<Json> Api::Overview(const Request& request) const {
  TOWLINE_ASSIGN_OR_RETURN(const std::string name_space, NamespaceOf(request));
  TOWLINE_ASSIGN_OR_RETURN(const uint64_t seconds, NumberOf(request, "span", "300"));
  const size_t span = absl::c_find(History::kSpansSeconds, static_cast<int64_t>(seconds)) -
                      History::kSpansSeconds.begin();
  if (span == History::kSpansSeconds.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("`span` must be one of ", absl::StrJoin(History::kSpansSeconds, ", ")));
  }
  std::vector<core::HandlerFigures> handlers;
  std::vector<core::PoolFigures> pools;
  TOWLINE_RETURN_IF_ERROR(engine_.Await([&](const Monitor& monitor) {
    handlers = monitor.CountHandlers();
    pools = monitor.CountPools();
    return true;
  }));
  const auto is_elsewhere = [&](const auto& figures) { return figures.name_space != name_space; };
  const bool incomplete = absl::c_any_of(handlers, [](const core::HandlerFigures& figures) {
    return figures.name_space == core::kOtherName && figures.waiting + figures.running > 0;
  });
  std::erase_if(handlers, is_elsewhere);
  std::erase_if(pools, is_elsewhere);
  const core::PoolFigures pool = pools.empty() ? core::PoolFigures() : pools[0];

  constexpr ptrdiff_t kRecentPoints = 5;
  std::vector<History::Point> recent = pulse_.ReadHistory(name_space, 0);
  recent.erase(recent.begin(), recent.end() - std::min(kRecentPoints, std::ssize(recent)));
  History::Point lately;
  for (const History::Point& point : recent) {
    lately.seconds += point.seconds;
    lately.succeeded += point.succeeded;
    lately.failed += point.failed;
  }
  lately.seconds = std::max<int64_t>(lately.seconds, 1);
  return Json::object(
      {{"handlers", DescribeEach(handlers, DescribeHandler)},
       {"uncounted_handlers", incomplete ? 1 : 0},
       {"workers", absl::c_accumulate(pool.workers, uint64_t{0})},
       {"active_workers", pool.workers[v1::WORKER_STATE_ACTIVE]},
       {"slots", pool.slots},
       {"busy_slots", pool.busy_slots},
       {"lately", DescribePoint(lately)},
       {"history", DescribeEach(pulse_.ReadHistory(name_space, span), DescribePoint)}});
}

absl::StatusOr<Json> Api::Groups(const Request& request) const {
  core::GroupSearch search{.name_part = request.Parameter("name"),
                           .only_failed = !request.Parameter("failed").empty()};
  TOWLINE_ASSIGN_OR_RETURN(search.name_space, NamespaceOf(request));
  TOWLINE_ASSIGN_OR_RETURN(search.page_size, PageSizeOf(request));
  if (const std::string place = request.Parameter("page"); !place.empty()) {
    absl::string_view id = place;
    search.place.among_finished = absl::ConsumePrefix(&id, kFinishedMark);
    TOWLINE_ASSIGN_OR_RETURN(search.place.below_id, ParseNumber(id, "page"));
  }
  TOWLINE_ASSIGN_OR_RETURN(const core::GroupPage page,
                           engine_.Get<core::GroupPage>(
                               [&](const Monitor& monitor) { return monitor.FindGroups(search); }));
  const std::string next =
      page.next ? absl::StrCat(page.next->among_finished ? kFinishedMark : "", page.next->below_id)
                : "";
  return Json::object(
      {{"groups", DescribeEach(page.groups, DescribeMessage)}, {"next_page_token", next}});
}

absl::StatusOr<Json> Api::Group(const Request& request) const {
  TOWLINE_ASSIGN_OR_RETURN(const std::string name_space, NamespaceOf(request));
  TOWLINE_ASSIGN_OR_RETURN(const uint64_t id, NumberOf(request, "id"));
  TOWLINE_ASSIGN_OR_RETURN(const uint64_t position, NumberOf(request, "page", "0"));
  TOWLINE_ASSIGN_OR_RETURN(const core::GroupView view,
                           engine_.Get<core::GroupView>([&](const Monitor& monitor) {
                             return monitor.ViewGroup(name_space, id, position, kTasksPerPage);
                           }));
  return Json::object(
      {{"group", DescribeMessage(view.info)},
       {"handlers", view.handlers},
       {"longest_running", DescribeEach(view.longest_running, DescribeMessage)},
       {"failures", DescribeEach(view.failures, DescribeMessage)},
       {"next_page_token", view.next_position ? absl::StrCat(*view.next_position) : ""}});
}

absl::StatusOr<Json> Api::Task(const Request& request) const {
  TOWLINE_ASSIGN_OR_RETURN(const std::string name_space, NamespaceOf(request));
  TOWLINE_ASSIGN_OR_RETURN(const uint64_t id, NumberOf(request, "id"));
  TOWLINE_ASSIGN_OR_RETURN(const uint64_t index, NumberOf(request, "index"));
  const bool brief = !request.Parameter("brief").empty();
  v1::TaskRef task;
  task.set_group_id(id);
  task.set_index(index);
  core::TaskView view;
  TOWLINE_RETURN_IF_ERROR(engine_.Await(
      [&](const Monitor& monitor) { return monitor.ViewTask(name_space, task, view); }));

  const Excerpts excerpts([this](const auto& read) { return engine_.ReadBlob(read); },
                          brief ? kBriefExcerptBytes : kExcerptBytes);
  const bool is_command = view.handler == kExecHandler;
  TOWLINE_ASSIGN_OR_RETURN(const Json input, is_command ? excerpts.Item(view.info.input())
                                                        : excerpts.Plain(view.info.input()));
  view.info.clear_input();
  Json command;
  if (is_command && view.shared.has_value() && !brief) {
    TOWLINE_ASSIGN_OR_RETURN(command, excerpts.Command(*view.shared));
  }
  Json output;
  if (view.result.has_value() && view.result->has_output()) {
    const v1::Packet& packet = view.result->output();
    TOWLINE_ASSIGN_OR_RETURN(output,
                             is_command ? excerpts.CommandResult(packet) : excerpts.Plain(packet));
    view.result->clear_output();
  }
  if (brief && view.result.has_value() && view.result->has_failure()) {
    v1::Failure& failure = *view.result->mutable_failure();
    failure.set_message(ToUtf8(failure.message(), kBriefExcerptBytes));
    failure.clear_stack_trace();
  }
  return Json::object({{"handler", view.handler},
                       {"task", DescribeMessage(view.info)},
                       {"result", view.result.has_value() ? DescribeMessage(*view.result) : Json()},
                       {"command", command},
                       {"input", input},
                       {"output", output}});
}

absl::StatusOr<Json> Api::Workers(const Request& request) const {
  return List(engine_, request, &Monitor::ListWorkers);
}

absl::StatusOr<Json> Api::Queues(const Request& request) const {
  return List(engine_, request, &Monitor::ListQueues);
}

absl::StatusOr<Json> Api::Topics(const Request& request) const {
  return List(engine_, request, &Monitor::ListTopics);
}

}  // namespace towline::web
