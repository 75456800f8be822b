#ifndef TOWLINE_COMMON_NET_GRPC_LIBRARY_H_
#define TOWLINE_COMMON_NET_GRPC_LIBRARY_H_

#include <grpc/grpc.h>

#include <mutex>

namespace towline {

// Starts gRPC for the rest of this process's life. Otherwise it shuts down with its last channel or
// server, and then waits for ever for any timer thread that a shortage had kept from starting.
inline void KeepGrpcRunning() {
  static std::once_flag once;
  std::call_once(once, grpc_init);
}

}  // namespace towline

#endif  // TOWLINE_COMMON_NET_GRPC_LIBRARY_H_
