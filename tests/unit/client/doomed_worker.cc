// Usage: doomed_worker ADDRESS TOKEN
// A worker that is killed by its first task of the handler "fragile".

#include <csignal>

#include "worker/worker.h"

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  towline::Worker worker({.endpoint = {.address = argv[1], .token = argv[2]},
                          .adoption_grace = absl::Milliseconds(50)});
  worker.Handle<int, int>("fragile", [](int /*input*/) { return std::raise(SIGKILL); })
      .IgnoreError();  // Run repeats it.
  return worker.Run().ok() ? 0 : 1;
}
