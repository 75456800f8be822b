#ifndef TOWLINE_TESTS_SIMULATION_WORK_AUDIT_H_
#define TOWLINE_TESTS_SIMULATION_WORK_AUDIT_H_

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/simulation/ledger.h"
#include "tests/simulation/observer.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// A worker's stream, as the core must see it from what it has read and written.
struct WorkerView {
  struct Holding {
    Attempt* attempt;
    bool parked = false;
    bool claimed = false;
    uint64_t resumed_at = 0;  // See HasTakenIn.
  };

  // Whether the worker has the handler, labels and capabilities that the task needs.
  bool Suits(const Task& task) const;

  // A message can be filled while the two before it wait to be written. So what the core reads
  // binds only the writes from NextBoundWrite() on.
  uint64_t NextBoundWrite() const { return writes + 2; }
  bool HasTakenIn(uint64_t bound_write) const { return writes >= bound_write; }

  uint32_t slots() const;
  uint32_t SlotsTaken() const;

  Tenure* tenure = nullptr;
  std::map<uint64_t, Holding> held;
  absl::Time change_time;
  uint64_t writes = 0;
  std::optional<uint64_t> draining_at;  // See HasTakenIn.
  int failures = 0;

  std::optional<uint64_t> shared_digest;
  std::vector<Attempt*> outcomes;  // Null for those that need not have counted.
  uint64_t acknowledged = 0;
};

// Audits what is dispatched to whom, and enters the fate of attempts in the ledger.
class WorkAudit : public Observer {
 public:
  WorkAudit(World& world, Ledger& ledger) : world_(world), ledger_(ledger) {}

  const std::map<core::PeerId, WorkerView>& workers() const { return workers_; }

  // Until then the core may hold tasks for workers that are away.
  absl::Time reserved_until() const { return reserved_until_; }

  void OnCrash() override;
  void OnRecovered() override;
  void OnWorkRequest(core::PeerId peer, const std::string& name_space,
                     const v1::WorkRequest& request) override;
  void OnWorkResponse(core::PeerId peer, const v1::WorkResponse& response) override;
  void OnStreamEnded(core::PeerId peer) override;

 private:
  void OnHello(core::PeerId peer, const std::string& name_space, const v1::Hello& hello);
  void OnClaim(WorkerView& worker, Attempt& attempt);
  void OnOutcome(WorkerView& worker, const v1::Outcome& outcome);
  void Release(WorkerView& worker, Attempt& attempt);

  void OnAssignment(WorkerView& worker, const v1::Batch& batch, const v1::Assignment& assignment,
                    bool cancelled);
  void AuditContent(WorkerView& worker, const v1::Batch& batch, const Task& task, bool cancelled);
  void AuditNeed(const Task& task, uint32_t generation);
  void AuditRoom(const WorkerView& worker, const Task& task);

  World& world_;
  Ledger& ledger_;
  std::deque<Tenure> tenures_;
  std::map<core::PeerId, WorkerView> workers_;
  absl::Time reserved_until_ = absl::InfinitePast();
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_WORK_AUDIT_H_
