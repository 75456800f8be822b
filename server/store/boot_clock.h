#ifndef TOWLINE_SERVER_STORE_BOOT_CLOCK_H_
#define TOWLINE_SERVER_STORE_BOOT_CLOCK_H_

#include <cstdint>
#include <ctime>

#include "absl/time/time.h"

namespace towline {

// The clock of leases. Unlike the steady clock, it goes on while the machine is suspended.
inline int64_t NanosSinceBoot() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return absl::ToInt64Nanoseconds(absl::DurationFromTimespec(now));
}

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_BOOT_CLOCK_H_
