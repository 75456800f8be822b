// The C++ side of the tests across languages. peer.py has the same parts.
//
//   peer client | worker   As the programs in examples/go and examples/node. The worker also has
//                          the remote middleware `scale`.
//   peer node              A node of a team.

#include <cstdint>
#include <iostream>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/client.h"
#include "client/middleware/node.h"
#include "common/program.h"
#include "worker/worker.h"

namespace towline {
namespace {

namespace mw = middleware;

// A step, half of it, whether it is odd, and the emitter's language.
using Greeting = std::tuple<int64_t, double, bool, std::string>;

absl::StatusOr<std::string> Shout(const std::string& text) {
  if (text.empty()) return absl::InvalidArgumentError("there is nothing to shout");
  return absl::AsciiStrToUpper(text);
}

mw::Halves Scale(mw::Context& context) {
  const double factor = co_await context.Get<double>("factor");
  co_yield {};
  co_await context.Update<std::vector<double>>("weights", [factor](std::vector<double>& weights) {
    for (double& weight : weights) weight *= factor;
  });
  context.Keep("weights");
  context.Erase("factor");
  context.Set("by", "C++");
}

absl::Status ServeHandlers() {
  TOWLINE_ASSIGN_OR_RETURN(Client client, Client::Connect(""));
  TOWLINE_RETURN_IF_ERROR(client.Publish("shout.ready", "C++"));
  TOWLINE_RETURN_IF_ERROR(client.Close());
  Worker worker;
  TOWLINE_RETURN_IF_ERROR((worker.Handle<std::string, std::string>("shout", Shout)));
  TOWLINE_RETURN_IF_ERROR(mw::Serve(worker, "scale", Scale));
  return worker.Run();
}

absl::Status ShoutLines() {
  TOWLINE_ASSIGN_OR_RETURN(Client client, Client::Connect(""));
  TOWLINE_ASSIGN_OR_RETURN(auto greetings,
                           client.Subscribe<std::string>({"shout.ready"}, {.from_start = true}));
  TOWLINE_ASSIGN_OR_RETURN(const auto greeting, greetings.Next());
  std::cerr << "the first worker is in " << greeting.value() << "\n";

  std::vector<std::string> lines;
  for (std::string line; std::getline(std::cin, line);) lines.push_back(line);
  TOWLINE_ASSIGN_OR_RETURN(const auto results, client.Map<std::string>("shout", lines));
  absl::Status status;
  for (size_t index = 0; index < results.size(); ++index) {
    if (const v1::Failure* failure = results[index].failure()) {
      std::cerr << "task " << index << " failed: " << failure->message() << "\n";
      status = absl::UnknownError("some tasks failed");
    } else {
      std::cout << *results[index] << "\n";
    }
  }
  return status;
}

// In every step it greets the others, has its weights scaled, and passes a barrier. With the role
// "finisher" it finishes the team in step 2.
absl::Status RunNode() {
  TOWLINE_ASSIGN_OR_RETURN(const auto node, mw::Node::Join());
  mw::Chain& chain = node->chain();
  std::string heard;
  chain.On<Greeting>("greeting", [&heard](const Greeting& greeting) {
    const auto& [step, half, odd, language] = greeting;
    absl::StrAppend(&heard, step, " ", half, odd ? " odd " : " even ", language, ", ");
  });

  mw::Context defaults;
  defaults.Set("weights", std::vector<double>{1, 0.5});
  defaults.Set("factor", 2);
  chain.Start(defaults);
  chain.Use([&chain](mw::Context& context) {
    const int64_t step = context.total_step();
    const Greeting greeting = {step, static_cast<double>(step) / 2, step % 2 == 1, "C++"};
    return chain.Emit("greeting", greeting, {.only_remote = true});
  });
  chain.Use(mw::Remote(node->client(), "scale"));
  chain.Use([&chain](mw::Context& context) -> mw::Halves {
    co_await chain.Barrier();
    if (chain.HasRole("finisher") && context.total_step() == 2) co_await chain.Finish();
    co_await chain.Barrier();
  });
  TOWLINE_RETURN_IF_ERROR(chain.Run(100));

  const mw::Context& context = chain.context();
  if (context.Has("factor")) return absl::InternalError("`factor` was not erased");
  TOWLINE_ASSIGN_OR_RETURN(const auto weights, context.Get<std::vector<double>>("weights"));
  TOWLINE_ASSIGN_OR_RETURN(const auto by, context.Get<std::string>("by"));
  std::cout << heard << "weights " << weights.at(0) << " " << weights.at(1) << " by " << by << "\n";
  return absl::OkStatus();
}

absl::Status Run(const std::string& part) {
  if (part == "client") return ShoutLines();
  if (part == "worker") return ServeHandlers();
  if (part == "node") return RunNode();
  return absl::InvalidArgumentError("usage: peer client | worker | node");
}

}  // namespace
}  // namespace towline

int main(int argc, char** argv) {
  towline::InitProgram(argv[0]);
  const absl::Status status = towline::Run(argc == 2 ? argv[1] : "");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
