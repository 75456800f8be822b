// Three processes learn which arm of a slot machine pays best:
//
//   towline run --size 3 --role 0=collector --role 1=learner --role 2=evaluator -- ./bandit
//
// The collector plays by the latest weights and emits what happened. The learner improves the
// weights by policy gradient, and publishes them on a topic that keeps only the latest. The
// evaluator finishes the team once they are good enough.

#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/middleware/node.h"
#include "common/program.h"

namespace {

namespace mw = towline::middleware;

using Weights = std::vector<double>;
using Batch = std::vector<std::tuple<int, bool>>;  // An arm, and whether it paid.

// Only the machine knows how often each arm pays.
constexpr std::array<double, 4> kPayouts = {0.2, 0.5, 0.8, 0.3};
constexpr double kGoodEnough = 0.75;

// The probability of playing each arm.
std::vector<double> Policy(Weights weights) {
  for (double& weight : weights) weight = std::exp(weight);
  const double sum = std::reduce(weights.begin(), weights.end());
  for (double& weight : weights) weight /= sum;
  return weights;
}

// Takes in whatever weights have arrived, without waiting for any.
absl::Status Refresh(towline::Subscription<Weights>& latest, mw::Context& context) {
  while (latest.ready()) {
    TOWLINE_ASSIGN_OR_RETURN(const auto event, latest.Poll());
    if (event.has_value()) context.Set("weights", event->value());
  }
  return absl::OkStatus();
}

mw::Middleware Collector(mw::Chain& chain) {
  return [&chain, random = std::mt19937(1)](mw::Context& context) mutable -> mw::Halves {
    const std::vector<double> policy = Policy(co_await context.Get<Weights>("weights"));
    std::discrete_distribution<int> choose(policy.begin(), policy.end());
    Batch batch(64);
    for (auto& [arm, paid] : batch) {
      arm = choose(random);
      paid = std::bernoulli_distribution(kPayouts[arm])(random);
    }
    co_await chain.Emit("batch", batch);
  };
}

mw::Middleware Learner(mw::Chain& chain) {
  return [&chain](mw::Context& context) -> mw::Halves {
    const std::optional<mw::Event> event = co_await chain.WaitFor("batch");
    if (!event.has_value()) co_return;  // The team is finished.
    const Batch batch = co_await towline::FromPacket<Batch>(event->payload());
    co_await context.Update<Weights>("weights", [&batch](Weights& weights) {
      const std::vector<double> policy = Policy(weights);
      for (const auto& [played, paid] : batch) {
        const double step = paid ? 0.02 : -0.02;
        weights[played] += step;
        for (size_t arm = 0; arm < weights.size(); ++arm) weights[arm] -= step * policy[arm];
      }
    });
  };
}

// It comes before the learner in the chain, so its back half sees what that has learnt.
mw::Middleware Publisher(towline::Client& client, const std::string& topic) {
  return [&client, topic](mw::Context& context) -> mw::Halves {
    co_yield {};
    const Weights weights = co_await context.Get<Weights>("weights");
    co_await client.Publish(topic, weights);
  };
}

mw::Middleware Evaluator(mw::Chain& chain) {
  return [&chain](mw::Context& context) -> mw::Halves {
    const std::vector<double> policy = Policy(co_await context.Get<Weights>("weights"));
    const double payout = std::inner_product(policy.begin(), policy.end(), kPayouts.begin(), 0.0);
    if (context.total_step() == 0) std::cout << absl::StrFormat("at first: %.2f a game\n", payout);
    if (payout < kGoodEnough) co_return;
    std::cout << absl::StrFormat("learnt: over %.2f a game, on arm %d\n", kGoodEnough,
                                 std::ranges::max_element(policy) - policy.begin());
    co_await chain.Finish();
  };
}

absl::Status Run() {
  TOWLINE_ASSIGN_OR_RETURN(const auto node, mw::Node::Join());
  mw::Chain& chain = node->chain();
  towline::Client& client = node->client();

  const std::string topic = absl::StrCat("bandit/", node->team().id(), "/weights");
  TOWLINE_RETURN_IF_ERROR(client.ConfigureTopic(topic, {.keep_latest = true}));
  TOWLINE_ASSIGN_OR_RETURN(
      auto latest, client.Subscribe<Weights>({topic}, {.from_start = true, .exclude_own = true}));

  mw::Context defaults;
  defaults.Set("weights", Weights(kPayouts.size()));
  defaults.Keep("weights");
  chain.Start(defaults);

  chain.Use([&](mw::Context& context) { return Refresh(latest, context); });
  if (chain.HasRole("collector")) chain.Use(Collector(chain));
  if (chain.HasRole("learner")) chain.Use(mw::Serial({Publisher(client, topic), Learner(chain)}));
  if (chain.HasRole("evaluator")) chain.Use(Evaluator(chain));
  chain.Use([&](mw::Context&) { return chain.Barrier(); });
  return chain.Run(1000);
}

}  // namespace

int main(int /*argc*/, char** argv) {
  towline::InitProgram(argv[0]);
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
