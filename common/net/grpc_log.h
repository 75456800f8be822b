#ifndef TOWLINE_COMMON_NET_GRPC_LOG_H_
#define TOWLINE_COMMON_NET_GRPC_LOG_H_

namespace towline {

// Sends gRPC's log to glog. Of failed handshakes it keeps one a minute, and that only if
// `of_server`: a client reports the cause itself. It affects the whole process, so never call it
// from a library.
void LimitHandshakeLogs(bool of_server);

}  // namespace towline

#endif  // TOWLINE_COMMON_NET_GRPC_LOG_H_
