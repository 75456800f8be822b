// Audits that a task has one result for each generation, that it never changes, and that it is the
// right one.

#ifndef TOWLINE_TESTS_SIMULATION_RESULT_AUDIT_H_
#define TOWLINE_TESTS_SIMULATION_RESULT_AUDIT_H_

#include "tests/simulation/ledger.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// The core has sent `result` as that of `task`.
void AuditResult(World& world, Ledger& ledger, Task& task, const v1::Result& result);

// The core has dispatched a task that depends on `dependency.task()`.
void AuditDependency(World& world, Ledger& ledger, const v1::Dependency& dependency);

// The core has shown this generation of `task`.
void AuditGeneration(World& world, const Task& task, uint32_t generation);

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_RESULT_AUDIT_H_
