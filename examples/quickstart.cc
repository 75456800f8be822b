#include <iostream>
#include <vector>

#include "server/embedded/embedded.h"

int main() {
  // A coordinator and a worker in this process. With Mode::kRemote, a cluster does the work.
  absl::StatusOr<towline::Context> pool = towline::Context::Create({
      .mode = towline::Mode::kEmbedded,
      .embedded = {.setup =
                       [](towline::Worker& worker) {
                         return worker.Handle<int, int>("square", [](int x) { return x * x; });
                       }},
  });
  if (!pool.ok()) {
    std::cerr << pool.status() << "\n";
    return 1;
  }

  const std::vector<int> numbers = {1, 2, 3, 4};
  const auto squares = pool->client().Map<int>("square", numbers, {.retries = 2});
  if (!squares.ok()) {
    std::cerr << squares.status() << "\n";
    return 1;
  }
  for (const towline::Result<int>& square : *squares) {
    if (square.ok()) std::cout << *square << "\n";  // Each result has its own status.
  }
}
