#include "tests/simulation/packer.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "tests/support/packing.h"

namespace towline::simulation {
namespace {

// It is in no type and no data.
constexpr absl::string_view kTypeMark = "\xFF";

void HideType(v1::Packet& packet) {
  if (packet.type().empty() || packet.has_blob()) return;
  packet.set_data(absl::StrCat(packet.type(), kTypeMark, packet.data()));
  packet.clear_type();
}

void ShowType(v1::Packet& packet) {
  const size_t mark = packet.data().find(kTypeMark.front());
  if (mark == std::string::npos) return;
  packet.set_type(packet.data().substr(0, mark));
  packet.mutable_data()->erase(0, mark + 1);
}

}  // namespace

v1::Call ForCore(World& world, v1::Call call) {
  if (call.has_wait_all()) {
    call.mutable_wait_all()->set_accept_packed(true);
  } else if (call.has_submit()) {
    for (v1::Packet& input : *call.mutable_submit()->mutable_inputs()) HideType(input);
    // A repeat need not come in the same form.
    if (world.random().Chance(0.8)) testing::Pack(*call.mutable_submit());
  }
  return call;
}

v1::WorkRequest ForCore(World& world, v1::WorkRequest request) {
  if (request.has_hello()) {
    request.mutable_hello()->mutable_capabilities()->set_packed_tasks(world.random().Chance(0.9));
  }
  for (v1::Outcome& outcome : *request.mutable_outcomes()) {
    if (outcome.has_output()) HideType(*outcome.mutable_output());
  }
  if (world.random().Chance(0.9)) testing::Pack(request);
  world.Reach(Situation::kOutcomesPacked, request.packed_outcomes().attempt_ids_size() > 2);
  return request;
}

void FromCore(World& world, v1::SessionResponse& response) {
  for (v1::Reply& reply : *response.mutable_replies()) {
    if (!reply.has_wait_all()) continue;
    world.Reach(Situation::kResultsPacked, reply.wait_all().packed_results().indices_size() > 2);
    testing::Unpack(*reply.mutable_wait_all());
    for (v1::Result& result : *reply.mutable_wait_all()->mutable_results()) {
      if (result.has_output()) ShowType(*result.mutable_output());
    }
  }
}

void FromCore(World& world, v1::WorkResponse& response) {
  for (v1::Batch& batch : *response.mutable_batches()) {
    world.Reach(Situation::kTasksPacked, batch.packed_tasks().inputs().sizes_size() > 2);
    testing::Unpack(batch);
    for (v1::Assignment& task : *batch.mutable_tasks()) ShowType(*task.mutable_input());
    for (v1::Dependency& dependency : *batch.mutable_dependencies()) {
      if (dependency.has_output()) ShowType(*dependency.mutable_output());
    }
  }
}

}  // namespace towline::simulation
