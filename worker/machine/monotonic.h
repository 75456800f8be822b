#ifndef TOWLINE_WORKER_MACHINE_MONOTONIC_H_
#define TOWLINE_WORKER_MACHINE_MONOTONIC_H_

#include <chrono>

#include "absl/time/time.h"

namespace towline::internal {

// The time since some fixed moment. Setting the system's clock does not change it.
inline absl::Duration MonotonicNow() {
  return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_MACHINE_MONOTONIC_H_
