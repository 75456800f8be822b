#ifndef TOWLINE_SERVER_CORE_CALLS_H_
#define TOWLINE_SERVER_CORE_CALLS_H_

#include "server/core/effects.h"
#include "server/core/parts.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

// Validates and carries out one call of a session, and queues its reply.
void HandleCall(Parts& parts, PeerId peer, const v1::Call& call);

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_CALLS_H_
