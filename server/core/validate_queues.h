#ifndef TOWLINE_SERVER_CORE_VALIDATE_QUEUES_H_
#define TOWLINE_SERVER_CORE_VALIDATE_QUEUES_H_

#include "absl/status/status.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

// The part of Validate() for the calls of QueueService. Any other call passes.
absl::Status ValidateQueueCall(const v1::Call& call);

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_VALIDATE_QUEUES_H_
