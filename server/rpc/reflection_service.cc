#include <algorithm>
#include <string>
#include <vector>

#include "google/protobuf/descriptor.pb.h"
#include "server/rpc/reflection.pb.h"
#include "server/rpc/reflection_v1alpha.pb.h"
#include "server/rpc/services.h"

namespace towline {
namespace {

using ProtoFile = google::protobuf::FileDescriptor;
using grpc::reflection::v1::ServerReflectionRequest;
using grpc::reflection::v1::ServerReflectionResponse;

class ReflectionRpc final : public Rpc {
 public:
  explicit ReflectionRpc(const ServiceList& services) : services_(services) {}

 private:
  void OnBegin(std::string /*name_space*/) override { Read(); }
  void OnWritten() override { Read(); }
  void OnHalfClosed() override { Finish(absl::OkStatus()); }

  void OnMessage(grpc::ByteBuffer& bytes) override {
    ServerReflectionResponse response;
    if (!Parse(bytes, *response.mutable_original_request())) return;
    const ServerReflectionRequest& request = response.original_request();
    response.set_valid_host(request.host());
    if (!Answer(request, response)) {
      response.mutable_error_response()->set_error_code(grpc::StatusCode::NOT_FOUND);
      response.mutable_error_response()->set_error_message("there is no such file or symbol");
    }
    Write(response);
  }

  bool Answer(const ServerReflectionRequest& request, ServerReflectionResponse& response) const {
    if (request.has_list_services()) {
      for (const auto* service : services_) {
        response.mutable_list_services_response()->add_service()->set_name(service->full_name());
      }
      return true;
    }
    const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
    if (const std::string& type = request.all_extension_numbers_of_type(); !type.empty()) {
      response.mutable_all_extension_numbers_response()->set_base_type_name(type);
      return pool.FindMessageTypeByName(type) != nullptr;
    }
    const ProtoFile* file = request.has_file_by_filename()
                                ? pool.FindFileByName(request.file_by_filename())
                                : pool.FindFileContainingSymbol(request.file_containing_symbol());
    if (file == nullptr) return false;
    for (const ProtoFile* each : WithImports(file)) {
      google::protobuf::FileDescriptorProto proto;
      each->CopyTo(&proto);
      response.mutable_file_descriptor_response()->add_file_descriptor_proto(
          proto.SerializeAsString());
    }
    return true;
  }

  static std::vector<const ProtoFile*> WithImports(const ProtoFile* file) {
    std::vector<const ProtoFile*> files = {file};
    for (size_t next = 0; next < files.size(); ++next) {
      for (int i = 0; i < files[next]->dependency_count(); ++i) {
        const ProtoFile* imported = files[next]->dependency(i);
        if (std::ranges::find(files, imported) == files.end()) files.push_back(imported);
      }
    }
    return files;
  }

  const ServiceList& services_;
};

}  // namespace

ServiceList ReflectionServices() {
  return {ServerReflectionRequest::descriptor()->file()->service(0),
          grpc::reflection::v1alpha::Anchor::descriptor()->file()->service(0)};
}

std::unique_ptr<Rpc> NewReflectionRpc(const ServiceList& services) {
  return std::make_unique<ReflectionRpc>(services);
}

}  // namespace towline
