// Usage: doomed_worker ADDRESS TOKEN
// A worker named "doomed", for tests that kill it. Its first task of the handler "fragile" does so
// too. "add" adds to a total that it keeps, and "count" yields the numbers below its input.

#include <csignal>

#include "common/status.h"
#include "worker/instance_host.h"

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  towline::Worker worker({.endpoint = {.address = argv[1], .token = argv[2]},
                          .name = "doomed",
                          .adoption_grace = absl::Milliseconds(50)});
  towline::InstanceHost<int> host(worker,
                                  {.mode = towline::InstanceMode::kAsync, .max_in_flight = 2});
  const auto count = [](int end, towline::TaskContext& task) {
    for (int n = 0; n < end; ++n) TOWLINE_RETURN_IF_ERROR(task.Yield(n));
    return absl::OkStatus();
  };
  // Run repeats their errors.
  worker.Handle<int, int>("fragile", [](int /*input*/) { return std::raise(SIGKILL); })
      .IgnoreError();
  worker.Handle<int, void>("count", count).IgnoreError();
  host.Method("add", [](int& total, int n) { return total += n; }).IgnoreError();
  return worker.Run().ok() ? 0 : 1;
}
