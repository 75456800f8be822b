// What tasks are and do. A packet's type is its tag, which is unique and tells the audits where the
// packet came from.

#ifndef TOWLINE_TESTS_SIMULATION_WORKLOAD_H_
#define TOWLINE_TESTS_SIMULATION_WORKLOAD_H_

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "tests/simulation/world.h"
#include "towline/v1/coordinator.pb.h"
#include "towline/v1/worker.pb.h"

namespace towline::simulation {

inline constexpr char kNamespace[] = "default";
inline constexpr char kInstancesNamespace[] = "instances";
inline constexpr char kGraphsNamespace[] = "graphs";
inline constexpr char kSweepNamespace[] = "sweep";
inline constexpr char kActorsNamespace[] = "actors";

inline constexpr char kCommonHandler[] = "common";  // Every worker has it.
inline constexpr char kRareHandler[] = "rare";
inline constexpr char kParentHandler[] = "parent";  // Only workers that park have these two.
inline constexpr char kGrandparentHandler[] = "grandparent";

inline constexpr char kLabel[] = "zone";
inline constexpr char kResource[] = "gpu";
inline constexpr int kMostResources = 2;

// The tag of an input that is submitted to an index which another task has.
inline constexpr char kConflictTag[] = "conflict";

// The tag of a blob that nobody uploads.
inline constexpr char kMissingBlobTag[] = "missing";

// What a task does on every worker. It follows from the seed and the input's tag.
struct Behaviour {
  static Behaviour Of(const World& world, const std::string& tag);

  absl::Duration run_time;
  double failure_chance = 0;
  double kill_chance = 0;  // It takes its worker down.
  bool invalid_output = false;
};

// The tag of an attempt's output, and its failure message. No two executions give the same.
std::string OutputTag(uint64_t attempt_id);

// The reverse of OutputTag. Returns 0 for any other text.
uint64_t AttemptOf(absl::string_view tag);

// The index that a Submit gave to its input number `input`.
inline uint64_t IndexOf(const v1::SubmitResponse& response, int input) {
  return input < response.indices_size() ? response.indices(input) : response.first_index() + input;
}

// A stand-in or not, which follows from the name.
v1::BlobRef BlobOf(const Mix& mix, const std::string& name);

v1::Packet DrawPacket(Random& random, const Mix& mix, const std::string& tag, size_t most_bytes);

// A Submit with a handler, inputs and options, but no group.
v1::SubmitRequest DrawSubmit(World& world);

// The Submit of a parent task, which is the same for each of its attempts.
v1::SubmitRequest DrawChildren(const World& world, const std::string& handler,
                               const v1::Claim& parent);

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_WORKLOAD_H_
