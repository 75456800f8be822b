#include "bench/echoes.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "worker/worker.h"

namespace towline::bench {
namespace {

// Waits for the next result, which must be that of `index`.
absl::Status Expect(ResultStream<std::string>& results, uint64_t index, size_t item_bytes) {
  TOWLINE_ASSIGN_OR_RETURN(const std::optional<Result<std::string>> result, results.Next());
  if (!result.has_value()) return absl::DataLossError(absl::StrCat("item ", index, " is missing"));
  return VerifyEcho(*result, index, item_bytes);
}

absl::Status MapEchoes(Client& client, size_t tasks, size_t item_bytes, bool durable) {
  MapStream<std::string> map = client.StartMap<std::string>(kEchoHandler, {.durable = durable});
  uint64_t pushed = 0;
  for (uint64_t index = 0; index < tasks; ++index) {
    // Reading all that is at hand first leaves room for a run of pushes.
    if (pushed < tasks && !map.ready()) {
      while (pushed < tasks && !map.full()) {
        TOWLINE_RETURN_IF_ERROR(map.Push(Payload(pushed++, item_bytes)));
      }
      if (pushed == tasks) map.Finish();
    }
    TOWLINE_RETURN_IF_ERROR(Expect(map, index, item_bytes));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status VerifyEcho(const Result<std::string>& result, uint64_t index, size_t item_bytes) {
  TOWLINE_RETURN_IF_ERROR(result.status());
  return Verify(*result, index, item_bytes);
}

absl::StatusOr<double> MapRate(Client& client, size_t tasks, size_t item_bytes, bool durable) {
  return Rate(tasks, [&] { return MapEchoes(client, tasks, item_bytes, durable); });
}

absl::Status LaunchEcho(Client& client, uint64_t index, bool durable) {
  return VerifyEcho(
      client.Launch<std::string>(kEchoHandler, Payload(index, kSmallBytes), {.durable = durable}),
      index);
}

absl::StatusOr<double> RoundTripMicros(Client& client, size_t trips, bool durable) {
  uint64_t index = 0;
  return MedianMicros(trips, [&] { return LaunchEcho(client, index++, durable); });
}

absl::Status EnqueueEchoes(Client& client, const std::string& group, size_t tasks) {
  constexpr size_t kTasksPerCall = 100'000;
  for (uint64_t index = 0; index < tasks;) {
    std::vector<std::string> inputs(std::min(kTasksPerCall, tasks - index));
    for (std::string& input : inputs) input = Payload(index++, kSmallBytes);
    TOWLINE_RETURN_IF_ERROR(client.Enqueue(group, kEchoHandler, inputs).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<double> CollectEchoes(Client& client, const std::string& group, size_t tasks) {
  ResultStream<std::string> results = client.Results<std::string>(group);
  TOWLINE_RETURN_IF_ERROR(Expect(results, 0, kSmallBytes));
  const Stopwatch stopwatch;
  for (uint64_t index = 1; index < tasks; ++index) {
    TOWLINE_RETURN_IF_ERROR(Expect(results, index, kSmallBytes));
  }
  return static_cast<double>(tasks - 1) / stopwatch.seconds();
}

}  // namespace towline::bench
