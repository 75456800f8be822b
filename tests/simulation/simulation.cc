#include "tests/simulation/simulation.h"

#include <algorithm>
#include <deque>
#include <vector>

#include "absl/strings/match.h"
#include "server/core/base/records.pb.h"
#include "tests/simulation/actors.h"
#include "tests/simulation/blob_audit.h"
#include "tests/simulation/call_audit.h"
#include "tests/simulation/client.h"
#include "tests/simulation/coordinator.h"
#include "tests/simulation/events.h"
#include "tests/simulation/graphs.h"
#include "tests/simulation/idle_audit.h"
#include "tests/simulation/instances.h"
#include "tests/simulation/queues.h"
#include "tests/simulation/sweep.h"
#include "tests/simulation/team.h"
#include "tests/simulation/work_audit.h"
#include "tests/simulation/worker.h"

namespace towline::simulation {
namespace {

// Longer than all the tasks of a run take on one slot, with every fault and retry.
constexpr absl::Duration kLongestRun = absl::Hours(12);

// An abandoned anonymous group keeps for ten minutes, and its request ids for ten more.
constexpr absl::Duration kCleanUpTime = absl::Minutes(21);

// Events keep for a day, and their topic for a week more. An empty queue keeps for a week.
constexpr absl::Duration kTopicCleanUpTime = absl::Hours(8 * 24 + 2);

void AuditLeftovers(World& world, const MemoryStore& store, bool events_too) {
  int workers = 0;
  int reservations = 0;
  for (const auto& [id, row] : store.rows) {
    records::Record record;
    const bool parsed = record.ParseFromString(row.record);
    workers += record.has_worker() ? 1 : 0;
    reservations += record.has_id_reservation() ? 1 : 0;
    if (parsed && (record.has_worker() || record.has_id_reservation() || record.has_horizon() ||
                   record.has_expired_name())) {
      continue;
    }
    const bool may_be_of_events = record.has_topic() || record.has_events() || record.has_team() ||
                                  record.has_queue() || record.has_producer() ||
                                  (record.has_spill() && world.mix().topics > 0);
    if (may_be_of_events && !events_too) continue;
    world.Audit(false, "the store follows live state", "row ", id, ": ", record.ShortDebugString());
  }
  world.Audit(workers <= world.mix().workers && reservations == 1, "the store follows live state",
              workers, " workers and ", reservations, " id reservations");
  for (const auto& [digest, blob] : store.blobs) {
    world.Audit(!events_too && absl::StartsWith(digest, kEventBlobPrefix),
                "unused blobs are deleted", digest);
  }
}

}  // namespace

Report Simulate(uint64_t seed, std::ostream* trace) {
  World world(seed, trace);
  Ledger ledger(world);
  CallAudit call_audit(world, ledger);
  WorkAudit work_audit(world, ledger);
  BlobAudit blob_audit(world);
  Coordinator coordinator(world, {&ledger, &call_audit, &work_audit, &blob_audit});

  std::deque<Worker> workers;
  for (int i = 0; i < world.mix().workers; ++i) workers.emplace_back(world, coordinator, ledger, i);
  std::vector<v1::TaskRef> accepted;
  std::deque<Client> clients;
  for (int i = 0; i < world.mix().clients; ++i) clients.emplace_back(world, coordinator, accepted);

  Events events(world, coordinator);
  Team team(world, coordinator);
  Queues queues(world, coordinator);
  Instances instances(world, coordinator);
  Graphs graphs(world, coordinator, blob_audit);
  Sweep sweep(world, coordinator);
  Actors actors(world, coordinator);

  const auto done = [&] {
    return std::ranges::all_of(clients, &Client::done) && events.done() && team.done() &&
           queues.done() && instances.done() && graphs.done() && sweep.done() && actors.done();
  };
  const absl::Time deadline = world.now() + kLongestRun;
  while (!done() && world.violation().empty() && world.now() < deadline) {
    world.Run(world.now() + absl::Seconds(1), done);
    AuditIdleSlots(world, ledger, work_audit);
  }
  world.Audit(done(), "all work ends", "a client still waits");

  world.StopFaults();
  world.Trace("the clients are done");
  world.Run(std::max(world.now(), world.quiet_time()) + kCleanUpTime, [] { return false; });
  world.Audit(std::ranges::all_of(workers, &Worker::idle), "all work ends", "a worker is busy");
  AuditLeftovers(world, coordinator.store(), /*events_too=*/false);
  world.Run(world.now() + kTopicCleanUpTime, [] { return false; });
  AuditLeftovers(world, coordinator.store(), /*events_too=*/true);
  return {world.violation(), world.trace_hash(), world.situations()};
}

}  // namespace towline::simulation
