#include "common/channel.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/stream.h"

namespace towline {
namespace {

std::shared_ptr<grpc::Channel> Connect(absl::string_view address, bool has_standbys) {
  grpc::ChannelArguments arguments;
  // A coordinator that froze, or whose machine vanished, is noticed within 15 s, or within 7 s
  // where there is another to turn to. An answer can lie unread for the 5 s of gRPC's backup
  // poller.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, has_standbys ? 1'000 : 5'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, has_standbys ? 6'000 : 10'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Despite its name, this is how long an attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5'000);
  // Otherwise a new channel would inherit the failed connection of an old one, and its backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Otherwise $http_proxy applies even to loopback.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetMaxReceiveMessageSize(kMaxRequestBytes);
  // With the scheme spelled out, a host called "xds" or "ipv4" is not taken for one.
  const absl::string_view scheme = absl::StartsWith(address, "unix:") ? "" : "dns:///";
  return grpc::CreateCustomChannel(absl::StrCat(scheme, address),
                                   grpc::InsecureChannelCredentials(), arguments);
}

// gRPC wraps the cause, such as "Connection refused", in layers that tell a user nothing.
absl::string_view InnermostCause(absl::string_view message) {
  const size_t last = message.rfind(": ");
  return last == absl::string_view::npos ? message : message.substr(last + 2);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Channel>> Channel::Create(const Endpoint& endpoint) {
  TOWLINE_ASSIGN_OR_RETURN(Endpoint resolved, ResolveEndpoint(endpoint));
  return absl::WrapUnique(new Channel(std::move(resolved)));
}

Channel::Channel(Endpoint endpoint)
    : endpoint_(std::move(endpoint)), addresses_(absl::StrSplit(endpoint_.address, ',')) {}

absl::Status Channel::Call(const std::string& method, const google::protobuf::MessageLite& request,
                           google::protobuf::MessageLite& response, absl::Time deadline) {
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  if (deadline != absl::InfiniteFuture()) context.set_deadline(absl::ToChronoTime(deadline));
  TOWLINE_ASSIGN_OR_RETURN(const std::shared_ptr<grpc::Channel> connection, Prepare(context));

  grpc::ByteBuffer bytes;
  grpc::Status status;
  Completion finished = [&queue](bool /*ok*/) { queue.Shutdown(); };
  const auto call =
      grpc::GenericStub(connection).PrepareUnaryCall(&context, method, Encode(request), &queue);
  call->StartCall();
  call->Finish(&bytes, &status, &finished);
  while (CompleteNext(queue)) {
  }
  TOWLINE_RETURN_IF_ERROR(Report(connection, FromGrpc(status)));
  return Decode(bytes, response);
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> Channel::Prepare(grpc::ClientContext& context) {
  const absl::MutexLock lock(&mutex_);
  if (connection_ == nullptr) {
    TOWLINE_ASSIGN_OR_RETURN(token_, FindToken(endpoint_));
    connection_ =
        Connect(absl::StripAsciiWhitespace(addresses_[next_address_++ % addresses_.size()]),
                addresses_.size() > 1);
  }
  if (!token_.empty()) context.AddMetadata(kAuthorizationKey, absl::StrCat("Bearer ", token_));
  context.AddMetadata(kNamespaceKey, endpoint_.name_space);
  return connection_;
}

absl::Status Channel::Report(const std::shared_ptr<grpc::Channel>& connection,
                             absl::Status status) {
  if (!absl::IsUnavailable(status) && !absl::IsUnauthenticated(status)) return status;
  {
    const absl::MutexLock lock(&mutex_);
    if (connection_ == connection) connection_.reset();
  }
  if (absl::StartsWith(status.message(), "failed to connect")) {
    return absl::UnavailableError(absl::StrCat("no coordinator at ", endpoint_.address, ": ",
                                               InnermostCause(status.message())));
  }
  return WithContext(status, absl::StrCat("coordinator at ", endpoint_.address));
}

}  // namespace towline
