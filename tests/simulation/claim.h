#ifndef TOWLINE_TESTS_SIMULATION_CLAIM_H_
#define TOWLINE_TESTS_SIMULATION_CLAIM_H_

#include "towline/v1/worker.pb.h"

namespace towline::simulation {

// What a worker says in its next hello about a task of `batch`.
inline v1::Claim ClaimOf(const v1::Batch& batch, const v1::Assignment& task) {
  v1::Claim claim;
  claim.set_attempt_id(task.attempt_id());
  claim.set_group_id(batch.group_id());
  claim.set_index(task.index());
  claim.set_generation(task.generation());
  claim.set_earlier_attempts(task.earlier_attempts());
  return claim;
}

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_CLAIM_H_
