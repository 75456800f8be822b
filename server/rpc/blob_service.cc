#include <string>
#include <utility>

#include "server/rpc/services.h"

namespace towline {
namespace {

template <typename Request, typename Response>
class BlobRpc final : public Rpc {
 public:
  explicit BlobRpc(Engine& engine) : engine_(engine) {}

 private:
  void OnBegin(std::string /*name_space*/) override { Read(); }

  void OnMessage(grpc::ByteBuffer& bytes) override {
    if (!Parse(bytes, request_)) return;
    if (!engine_.availability().ok()) return Finish(engine_.availability());
    Hold();
    Serve(request_);
  }

  void Serve(const v1::WriteBlobRequest& request) {
    engine_.WriteBlob(request, [this](const absl::Status& status) { Answer(status); });
  }

  void Serve(const v1::ReadBlobRequest& request) {
    engine_.ReadBlob(request, [this](absl::StatusOr<std::string> data) {
      const absl::Status status = data.status();
      if (status.ok()) response_.set_data(*std::move(data));
      Answer(status);
    });
  }

  void Serve(const v1::KeepBlobRequest& request) {
    const bool kept = engine_.core().KeepBlob(request.blob());
    Answer(kept ? absl::OkStatus() : absl::NotFoundError("there is no such blob"));
  }

  void Answer(const absl::Status& status) {
    if (status.ok()) Write(response_);
    Finish(status);
    LetGo();
  }

  Engine& engine_;
  Request request_;
  Response response_;
};

}  // namespace

std::unique_ptr<Rpc> NewBlobRpc(const google::protobuf::MethodDescriptor& method, Engine& engine) {
  if (method.name() == "WriteBlob") {
    return std::make_unique<BlobRpc<v1::WriteBlobRequest, v1::WriteBlobResponse>>(engine);
  }
  if (method.name() == "ReadBlob") {
    return std::make_unique<BlobRpc<v1::ReadBlobRequest, v1::ReadBlobResponse>>(engine);
  }
  return std::make_unique<BlobRpc<v1::KeepBlobRequest, v1::KeepBlobResponse>>(engine);
}

}  // namespace towline
