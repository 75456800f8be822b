#ifndef TOWLINE_SERVER_RPC_LENDING_H_
#define TOWLINE_SERVER_RPC_LENDING_H_

#include <grpcpp/support/byte_buffer.h>

#include <memory>

#include "google/protobuf/message_lite.h"

namespace towline {

// As Encode, but large strings are lent to gRPC instead of copied. It keeps the message until it
// has sent them, on whichever thread that is, so nobody may change the message any more.
grpc::ByteBuffer EncodeLending(const std::shared_ptr<const google::protobuf::MessageLite>& message);

}  // namespace towline

#endif  // TOWLINE_SERVER_RPC_LENDING_H_
