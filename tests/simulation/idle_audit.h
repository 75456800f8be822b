#ifndef TOWLINE_TESTS_SIMULATION_IDLE_AUDIT_H_
#define TOWLINE_TESTS_SIMULATION_IDLE_AUDIT_H_

#include "tests/simulation/ledger.h"
#include "tests/simulation/work_audit.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// Audits that no ready task has waited long beside an idle slot that suits it. Does nothing while a
// fault, or the grace period of a worker that is away, could explain the wait.
void AuditIdleSlots(World& world, Ledger& ledger, const WorkAudit& work);

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_IDLE_AUDIT_H_
