// gRPC tells its caller that a TLS handshake failed, but not why.

#ifndef TOWLINE_COMMON_NET_HANDSHAKE_H_
#define TOWLINE_COMMON_NET_HANDSHAKE_H_

#include <string>

#include "common/net/route.h"

namespace towline {

// Shakes hands with "HOST:PORT" once more, and returns what is wrong and the remedy, or "" if TLS
// is not to blame. It sends no token, and waits for the peer for at most two seconds.
std::string ExplainHandshake(const Route& route, const std::string& address);

}  // namespace towline

#endif  // TOWLINE_COMMON_NET_HANDSHAKE_H_
