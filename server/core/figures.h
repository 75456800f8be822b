// What a coordinator counts, as plain data.

#ifndef TOWLINE_SERVER_CORE_FIGURES_H_
#define TOWLINE_SERVER_CORE_FIGURES_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "towline/v1/coordinator.pb.h"

namespace towline::core {

// Users choose names, so only this many handlers, namespaces and queues get figures of their own.
// The rest are added up under kOtherName, which no namespace can be called.
inline constexpr size_t kMaxNamedFigures = 256;
inline constexpr char kOtherName[] = "(other)";

struct Histogram {
  static constexpr int64_t kMicro = 1000;
  static constexpr int64_t kMilli = 1000 * kMicro;
  static constexpr int64_t kSecond = 1000 * kMilli;
  static constexpr auto kBoundsNanos = std::to_array<int64_t>(
      {10 * kMicro,  100 * kMicro,  250 * kMicro,   500 * kMicro,   kMilli,       2500 * kMicro,
       5 * kMilli,   10 * kMilli,   25 * kMilli,    50 * kMilli,    100 * kMilli, 250 * kMilli,
       500 * kMilli, kSecond,       2500 * kMilli,  5 * kSecond,    10 * kSecond, 30 * kSecond,
       60 * kSecond, 300 * kSecond, 1800 * kSecond, 10800 * kSecond});

  // The search begins at the short end: only what is short comes often.
  void Add(int64_t nanos, uint64_t times = 1) {
    size_t bucket = 0;
    while (bucket < kBoundsNanos.size() && nanos > kBoundsNanos[bucket]) ++bucket;
    buckets[bucket] += times;
    sum_nanos += static_cast<double>(nanos) * static_cast<double>(times);
  }

  uint64_t count() const {
    uint64_t sum = 0;
    for (const uint64_t in_bucket : buckets) sum += in_bucket;
    return sum;
  }

  // Each has what is above the bound before and up to its own. The last has no bound.
  std::array<uint64_t, kBoundsNanos.size() + 1> buckets{};
  double sum_nanos = 0;
};

// Why a task is run again: its own failure, the loss of its worker, or a call of Retry.
enum class RetryCause : uint8_t { kFailure, kWorkerLost, kRequest };

// The tasks of one handler in one namespace. Counters begin with the core.
struct HandlerFigures {
  uint64_t succeeded() const { return results[v1::FAILURE_REASON_UNSPECIFIED]; }
  uint64_t cancelled() const { return results[v1::FAILURE_REASON_CANCELLED]; }
  uint64_t failed() const {
    uint64_t sum = 0;
    for (const uint64_t with_reason : results) sum += with_reason;
    return sum - succeeded() - cancelled();
  }

  std::string name_space;
  std::string handler;

  // As in v1::TaskCounts. `blocked` is the part of `waiting` that waits for other tasks.
  uint64_t waiting = 0;
  uint64_t blocked = 0;
  uint64_t running = 0;

  // Of the workers that have the handler and take tasks.
  uint64_t slots = 0;

  uint64_t submitted = 0;
  std::array<uint64_t, v1::FailureReason_ARRAYSIZE> results{};  // By reason.
  std::array<uint64_t, 3> retries{};                            // By RetryCause.
  Histogram run_time;                                           // Of last attempts.
  Histogram latency;                                            // From submission to result.
};

// The workers of one namespace.
struct PoolFigures {
  std::string name_space;
  std::array<uint64_t, v1::WorkerState_ARRAYSIZE> workers{};  // By state.

  // Of those that are connected.
  uint64_t slots = 0;
  uint64_t busy_slots = 0;
};

struct QueueFigures {
  std::string name_space;
  v1::QueueInfo info;
};

// How much the coordinator keeps, in all namespaces.
struct Holdings {
  struct Limited {
    uint64_t count = 0;
    uint64_t limit = 0;
  };

  Limited tasks;
  Limited groups;
  Limited topics;
  Limited queues;
  uint64_t topic_bytes = 0;
  uint64_t uncommitted_bytes = 0;
  std::vector<QueueFigures> fullest_queues;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_FIGURES_H_
