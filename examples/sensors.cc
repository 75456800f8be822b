// A robot drives at a wall. Its range finder (10 Hz) and its wheels (50 Hz) are joined by
// timestamp, and two more stages decide when to brake. The same modules run in three ways:
//
//   sensors              on threads
//   sensors sequential   in turn on one thread, for a debugger
//   sensors MODULE       only that module, over the queues of the coordinator at $TOWLINE_ADDRESS

#include <cstdint>
#include <iostream>
#include <optional>
#include <string>
#include <tuple>

#include "client/pipeline/pipeline.h"
#include "client/queue/remote.h"
#include "common/program.h"
#include "common/time.h"

namespace {

using towline::pipeline::Inputs;
using towline::pipeline::Output;
using Reading = std::tuple<int, int>;  // Millimetres to the wall, and millimetres a second.

// Three seconds of a sensor that reads `value(ms)` every `period_ms`.
towline::pipeline::Step Sensor(int period_ms, int (*value)(int ms)) {
  return [=, ms = 0](const Inputs&) mutable -> Output {
    ms += period_ms;
    if (ms > 3000) return Output::End();
    towline::Packet packet = towline::ToPacket(value(ms));
    towline::ToProto(absl::FromUnixMillis(ms), packet.mutable_timestamp());
    return packet;
  };
}

Output Fuse(const Inputs& inputs) {
  if (!inputs["speed"]) return Output::Skip();  // The wheels said nothing at this time.
  TOWLINE_ASSIGN_OR_RETURN(const int range, inputs["range"].As<int>());
  TOWLINE_ASSIGN_OR_RETURN(const int speed, inputs["speed"].As<int>());
  return Reading(range, speed);  // It gets the timestamp of its inputs.
}

Output MillisecondsLeft(const Inputs& inputs) {
  TOWLINE_ASSIGN_OR_RETURN(const Reading reading, inputs[0].As<Reading>());
  const auto [range, speed] = reading;
  if (speed <= 0) return Output::Skip();
  return 1000 * range / speed;
}

Output Brake(const Inputs& inputs) {
  TOWLINE_ASSIGN_OR_RETURN(const int left_ms, inputs[0].As<int>());
  if (left_ms >= 500) return Output::Skip();
  const int64_t ms = absl::ToUnixMillis(towline::FromProto(inputs[0]->timestamp()));
  return absl::StrCat("brake at ", ms, " ms: ", left_ms, " ms to the wall");
}

absl::Status Run(const std::string& way) {
  std::optional<towline::Client> client;
  if (way != "threads" && way != "sequential") {
    TOWLINE_ASSIGN_OR_RETURN(client, towline::Client::Connect(""));
  }
  const auto open = [&client](const std::string& name) -> absl::StatusOr<towline::Queue> {
    if (client.has_value()) return towline::OpenQueue(*client, name);
    return towline::Queue::InMemory(name);
  };
  TOWLINE_ASSIGN_OR_RETURN(const towline::Queue range, open("range"));
  TOWLINE_ASSIGN_OR_RETURN(const towline::Queue speed, open("speed"));
  TOWLINE_ASSIGN_OR_RETURN(const towline::Queue fused, open("fused"));
  TOWLINE_ASSIGN_OR_RETURN(const towline::Queue left, open("left"));

  towline::pipeline::Pipeline pipeline;
  pipeline.Add({.name = "laser", .outputs = {range}, .deterministic = true},
               Sensor(100, [](int ms) { return 6400 - 2 * ms; }));
  pipeline.Add({.name = "wheels", .outputs = {speed}, .deterministic = true},
               Sensor(20, [](int /*ms*/) { return 2000; }));
  pipeline.Add({.name = "fuse",
                .inputs = {range, speed},
                .outputs = {fused},
                .join = towline::pipeline::JoinByTimestamp()},
               Fuse);
  pipeline.Add({.name = "predict", .inputs = {fused}, .outputs = {left}}, MillisecondsLeft);
  pipeline.Add({.name = "brake", .inputs = {left}}, Brake)
      .OnOutput([](const towline::SharedPacket& alarm) {
        std::cout << alarm->data() << "\n" << std::flush;
        return absl::OkStatus();
      });

  if (client.has_value()) return pipeline.RunOnly(way);
  using towline::pipeline::Mode;
  return pipeline.Run(way == "threads" ? Mode::kParallel : Mode::kSequential);
}

}  // namespace

int main(int argc, char** argv) {
  towline::InitProgram(argv[0]);
  const absl::Status status = Run(argc > 1 ? argv[1] : "threads");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
