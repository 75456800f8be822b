#ifndef TOWLINE_SERVER_CORE_CALLS_CALL_TABLE_H_
#define TOWLINE_SERVER_CORE_CALLS_CALL_TABLE_H_

#include <cstdint>
#include <variant>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "server/core/calls/handlers.h"
#include "server/core/effects.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

// What a caller must be allowed to do. Each includes those before it.
enum class Privilege : uint8_t {
  kLook,
  kHandle,  // What the code of a task needs.
  kManage,
};

// All that the coordinator knows of one request of v1::Call.
struct CallSpec {
  v1::Call::RequestCase request;
  absl::string_view method;  // Of the plain RPC that makes this call, if there is one.
  Privilege privilege;
  absl::Status (*validate)(const v1::Call& call);
  std::variant<handlers::Answering*, handlers::Opening*, handlers::Transferring*,
               handlers::Steering*>
      handle;
};

absl::Span<const CallSpec> AllCalls();

// Null if there is none.
const CallSpec* FindCall(v1::Call::RequestCase request);

// Carries out a session's call, or refuses it.
void HandleCall(Parts& parts, PeerId peer, const v1::Call& call);

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_CALLS_CALL_TABLE_H_
