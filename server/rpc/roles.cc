#include "server/rpc/roles.h"

#include <array>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "server/core/calls/call_table.h"

namespace towline {
namespace {

using core::Privilege;

// See SubmitRequest.sponsor.
constexpr absl::string_view kSponsoredHandler = "towline.python";

// For the methods that are no call of the core. A reader calls KeepBlob so that an output stays
// while it is fetched, and CheckBlob removes nothing but damage.
constexpr auto kOtherMethods = std::to_array<std::pair<absl::string_view, Privilege>>({
    {"Session", Privilege::kLook},
    {"ReadBlob", Privilege::kLook},
    {"DownloadBlob", Privilege::kLook},
    {"SignRead", Privilege::kLook},
    {"KeepBlob", Privilege::kLook},
    {"CheckBlob", Privilege::kLook},
    {"GetBlobStore", Privilege::kLook},
    {"ServerReflectionInfo", Privilege::kLook},
    {"WriteBlob", Privilege::kHandle},
    {"UploadBlob", Privilege::kHandle},
    {"SignWrite", Privilege::kHandle},
    {"InstallBlob", Privilege::kHandle},
});

Privilege PrivilegeFor(absl::string_view method) {
  for (const core::CallSpec& call : core::AllCalls()) {
    if (call.method == method) return call.privilege;
  }
  for (const auto& [name, privilege] : kOtherMethods) {
    if (name == method) return privilege;
  }
  return Privilege::kManage;
}

absl::Status Deny(Role role, absl::string_view what, Role needed) {
  return absl::PermissionDeniedError(absl::StrCat("a ", RoleName(role), " token may not ", what,
                                                  "; that takes a ", RoleName(needed),
                                                  " or an admin token"));
}

absl::Status Require(Role role, Privilege needed, absl::string_view method) {
  const Privilege held = role == Role::kReadOnly ? Privilege::kLook
                         : role == Role::kWorker ? Privilege::kHandle
                                                 : Privilege::kManage;
  return held >= needed ? absl::OkStatus()
                        : Deny(role, absl::StrCat("call ", method), Role::kClient);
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
  if (method != "Work") return Require(role, PrivilegeFor(method), method);
  const bool allowed = role == Role::kWorker || role == Role::kAdmin;
  return allowed ? absl::OkStatus() : Deny(role, "run tasks", Role::kWorker);
}

absl::Status AuthorizeCall(Role role, core::PeerId session, const v1::Call& call,
                           const core::Core& core) {
  if (role == Role::kAdmin || role == Role::kClient) return absl::OkStatus();
  const core::CallSpec* spec = core::FindCall(call.request_case());
  if (spec == nullptr) return absl::OkStatus();  // The core refuses it.
  TOWLINE_RETURN_IF_ERROR(Require(role, spec->privilege, spec->method));

  // The reserved handlers run whatever code they are sent.
  const v1::SubmitRequest& submit = call.submit();
  if (submit.handler() == kSponsoredHandler && submit.has_sponsor()) {
    if (!core.IsHeld(session, submit.sponsor(), kSponsoredHandler)) {
      return Deny(role, "submit pickled functions unless their sponsor is a call that is running",
                  Role::kClient);
    }
  } else if (absl::StartsWith(submit.handler(), "towline.")) {
    return Deny(role, "submit commands or pickled functions", Role::kClient);
  }
  const v1::GroupRef* group = GroupAtStake(call);
  if (group == nullptr) return absl::OkStatus();
  // With no kind, the core will say that there is no such group.
  const auto kind = group->has_id() ? core.KindOfGroup(group->id()) : group->kind_case();
  if (kind == v1::GroupRef::kName && !call.has_wait_all()) {
    return Deny(role, absl::StrCat("call ", spec->method, " for a named group"), Role::kClient);
  }
  if (kind == v1::GroupRef::kToken && role == Role::kReadOnly) {
    return Deny(role, "take the results of an anonymous group", Role::kClient);
  }
  return absl::OkStatus();
}

}  // namespace towline
