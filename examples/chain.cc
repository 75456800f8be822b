#include "client/middleware/chain.h"

#include <iostream>

namespace mw = towline::middleware;

// A coroutine. Its front half runs before the later middlewares, and its back half after them.
mw::Halves Report(mw::Context& context) {
  const int before = co_await context.Get<int>("sum");  // An error ends the middleware here.
  co_yield {};
  const int after = co_await context.Get<int>("sum");
  std::cout << "step " << context.total_step() << ": " << before << " to " << after << "\n";
}

// A plain function has only a front half.
absl::Status Add(mw::Context& context) {
  return context.Update<int>("sum", [](int& sum) { sum += 10; });
}

int main() {
  mw::Context defaults;
  defaults.Set("sum", 0);
  defaults.Keep("sum");  // Other fields return to their defaults after each step.

  mw::Chain chain;
  chain.Start(defaults);
  chain.Use(Report);
  chain.Use(Add);
  const absl::Status status = chain.Run(3);
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
