#ifndef TOWLINE_COMMON_CHANNEL_H_
#define TOWLINE_COMMON_CHANNEL_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/endpoint.h"
#include "google/protobuf/message_lite.h"

namespace grpc {
class Channel;
class ClientContext;
}  // namespace grpc

namespace towline {

// The way to a coordinator: a gRPC channel with settings that suit a cluster, and the caller's
// token and namespace. It connects on first use. Thread-safe.
class Channel {
 public:
  // Fails only if the endpoint is malformed.
  static absl::StatusOr<std::shared_ptr<Channel>> Create(const Endpoint& endpoint);

  // As resolved.
  const Endpoint& endpoint() const { return endpoint_; }

  // Makes one unary call, such as "/towline.v1.BlobService/ReadBlob", and does not repeat it.
  absl::Status Call(const std::string& method, const google::protobuf::MessageLite& request,
                    google::protobuf::MessageLite& response, absl::Time deadline);

  // Adds the token and the namespace to a call, and returns the connection to make it on.
  absl::StatusOr<std::shared_ptr<grpc::Channel>> Prepare(grpc::ClientContext& context);

  // Reports how a call on `connection` ended. After UNAVAILABLE or UNAUTHENTICATED the next call
  // connects afresh, to the next address and with the token read again. Returns `status`, with the
  // address added where it is the coordinator that could not be reached.
  absl::Status Report(const std::shared_ptr<grpc::Channel>& connection, absl::Status status);

 private:
  explicit Channel(Endpoint endpoint);

  const Endpoint endpoint_;
  const std::vector<std::string> addresses_;

  absl::Mutex mutex_;
  size_t next_address_ ABSL_GUARDED_BY(mutex_) = 0;
  std::shared_ptr<grpc::Channel> connection_ ABSL_GUARDED_BY(mutex_);
  std::string token_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace towline

#endif  // TOWLINE_COMMON_CHANNEL_H_
