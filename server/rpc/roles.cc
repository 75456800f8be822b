#include "server/rpc/roles.h"

#include <array>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace towline {
namespace {

// For every role. A reader calls KeepBlob so that an output stays while it is fetched.
constexpr auto kLookingMethods = std::to_array<absl::string_view>(
    {"Session", "WaitAll", "GetGroup", "GetTasks", "ListGroups", "ListWorkers", "Subscribe",
     "ListTopics", "GetQueue", "ListQueues", "ReadBlob", "KeepBlob", "ServerReflectionInfo"});

// What handlers need beyond that. A method that is in neither list is for clients alone.
constexpr auto kHandlerMethods = std::to_array<absl::string_view>(
    {"Submit", "Cancel", "Release", "Publish", "DeleteTopic", "WriteBlob", "OpenQueue", "Put",
     "Get", "Ack", "Exchange", "Hold", "CloseQueue", "DeleteQueue", "JoinTeam", "LeaveTeam",
     "Barrier", "FinishTeam"});

absl::Status Deny(Role role, absl::string_view what, Role needed) {
  return absl::PermissionDeniedError(absl::StrCat("a ", RoleName(role), " token may not ", what,
                                                  "; that takes a ", RoleName(needed),
                                                  " or an admin token"));
}

// The group that a call can change, if any. Reading an anonymous group lets it forget its results.
const v1::GroupRef* GroupAtStake(const v1::Call& call) {
  if (call.has_submit()) return &call.submit().group();
  if (call.has_cancel()) return &call.cancel().group();
  if (call.has_release()) return &call.release().group();
  return call.has_wait_all() ? &call.wait_all().group() : nullptr;
}

}  // namespace

absl::Status AuthorizeMethod(Role role, absl::string_view method) {
  if (role == Role::kAdmin || absl::c_linear_search(kLookingMethods, method)) {
    return absl::OkStatus();
  }
  if (method == "Work") {
    return role == Role::kWorker ? absl::OkStatus() : Deny(role, "run tasks", Role::kWorker);
  }
  const bool allowed = role == Role::kClient ||
                       (role == Role::kWorker && absl::c_linear_search(kHandlerMethods, method));
  return allowed ? absl::OkStatus() : Deny(role, absl::StrCat("call ", method), Role::kClient);
}

absl::Status AuthorizeCall(Role role, const v1::Call& call, const core::Core& core) {
  if (role == Role::kAdmin || role == Role::kClient) return absl::OkStatus();
  // The first two are about a call that was allowed, and the core refuses the third.
  if (call.has_acknowledge() || call.has_hang_up() ||
      call.request_case() == v1::Call::REQUEST_NOT_SET) {
    return absl::OkStatus();
  }
  const auto* request = v1::Call::descriptor()->FindFieldByNumber(call.request_case());
  const absl::string_view method = absl::StripSuffix(request->message_type()->name(), "Request");
  TOWLINE_RETURN_IF_ERROR(AuthorizeMethod(role, method));

  // The reserved handlers run whatever code they are sent.
  if (absl::StartsWith(call.submit().handler(), "towline.")) {
    return Deny(role, "submit commands or pickled functions", Role::kClient);
  }
  const v1::GroupRef* group = GroupAtStake(call);
  if (group == nullptr) return absl::OkStatus();
  // With no kind, the core will say that there is no such group.
  const auto kind = group->has_id() ? core.KindOfGroup(group->id()) : group->kind_case();
  if (kind == v1::GroupRef::kName && !call.has_wait_all()) {
    return Deny(role, absl::StrCat("call ", method, " for a named group"), Role::kClient);
  }
  if (kind == v1::GroupRef::kToken && role == Role::kReadOnly) {
    return Deny(role, "take the results of an anonymous group", Role::kClient);
  }
  return absl::OkStatus();
}

}  // namespace towline
