#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "server/rpc/health.pb.h"
#include "server/rpc/services.h"

namespace towline {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

class Health::HealthRpc final : public Rpc {
 public:
  HealthRpc(Health& health, bool watch) : health_(health), watch_(watch) {}
  ~HealthRpc() override { health_.watchers_.erase(this); }

  // Sends the status unless the client has it.
  void Report() {
    HealthCheckResponse response;
    response.set_status(!known_            ? HealthCheckResponse::SERVICE_UNKNOWN
                        : health_.serving_ ? HealthCheckResponse::SERVING
                                           : HealthCheckResponse::NOT_SERVING);
    if (!writing() && std::exchange(sent_, response.status()) != response.status()) Write(response);
  }

 private:
  void OnBegin(std::string /*name_space*/) override { Read(); }

  void OnMessage(grpc::ByteBuffer& bytes) override {
    HealthCheckRequest request;
    if (!Parse(bytes, request)) return;
    const std::string& service = request.service();
    known_ =
        service.empty() ||
        (absl::StartsWith(service, "towline.") &&
         google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(service) != nullptr);
    if (!known_ && !watch_) return Finish(absl::NotFoundError("there is no such service"));
    Report();
    if (!watch_) return Finish(absl::OkStatus());
    health_.watchers_.insert(this);
  }

  void OnWritten() override { Report(); }

  Health& health_;
  const bool watch_;
  bool known_ = false;
  HealthCheckResponse::ServingStatus sent_ = HealthCheckResponse::UNKNOWN;
};

const google::protobuf::ServiceDescriptor& Health::descriptor() {
  return *HealthCheckRequest::descriptor()->file()->service(0);
}

std::unique_ptr<Rpc> Health::NewRpc(const google::protobuf::MethodDescriptor& method) {
  return std::make_unique<HealthRpc>(*this, /*watch=*/method.server_streaming());
}

void Health::SetServing(bool serving) {
  if (std::exchange(serving_, serving) == serving) return;
  for (HealthRpc* watcher : watchers_) watcher->Report();
}

}  // namespace towline
