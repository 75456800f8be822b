// What each RPC of the coordinator does.

#ifndef TOWLINE_SERVER_RPC_SERVICES_H_
#define TOWLINE_SERVER_RPC_SERVICES_H_

#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "google/protobuf/descriptor.h"
#include "server/engine/engine.h"
#include "server/rpc/rpc.h"

namespace towline {

// The calls that become peers of the core: all but those of blobs and health.
std::unique_ptr<Rpc> NewCoordinatorRpc(const google::protobuf::MethodDescriptor& method,
                                       Engine& engine);
std::unique_ptr<Rpc> NewWorkerRpc(Engine& engine);

std::unique_ptr<Rpc> NewBlobRpc(const google::protobuf::MethodDescriptor& method, Engine& engine);

using ServiceList = std::vector<const google::protobuf::ServiceDescriptor*>;

// Reflection, under each of its names. `services` are all that it lists, and must outlive the call.
ServiceList ReflectionServices();
std::unique_ptr<Rpc> NewReflectionRpc(const ServiceList& services);

// The health service, which unlike the others works while the engine is unavailable.
class Health {
 public:
  static const google::protobuf::ServiceDescriptor& descriptor();

  std::unique_ptr<Rpc> NewRpc(const google::protobuf::MethodDescriptor& method);

  // Tells the watchers if this is a change.
  void SetServing(bool serving);

 private:
  class HealthRpc;

  bool serving_ = true;
  absl::flat_hash_set<HealthRpc*> watchers_;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_RPC_SERVICES_H_
