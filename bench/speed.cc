#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "bench/bench.h"
#include "bench/cluster.h"
#include "bench/events.h"
#include "bench/floor.h"
#include "bench/process.h"
#include "bench/queues.h"
#include "common/limits.h"
#include "worker/worker.h"

namespace towline::bench {
namespace {

constexpr size_t kRounds = 5;
constexpr size_t kFloorBatch = 1024;
constexpr double kMicrosPerSecond = 1e6;

// A figure, and how to take one sample of it.
struct Trial {
  Figure figure;
  std::function<absl::StatusOr<double>()> sample;
};

// Returns a sampler of how many `units` a second `run` gets through.
auto Rate(size_t units, std::function<absl::Status()> run) {
  return [units, run = std::move(run)]() -> absl::StatusOr<double> {
    TOWLINE_ASSIGN_OR_RETURN(const double seconds, MedianSeconds(1, run));
    return static_cast<double>(units) / seconds;
  };
}

auto MedianMicros(size_t runs, std::function<absl::Status()> run) {
  return [runs, run = std::move(run)]() -> absl::StatusOr<double> {
    TOWLINE_ASSIGN_OR_RETURN(const double seconds, MedianSeconds(runs, run));
    return seconds * kMicrosPerSecond;
  };
}

absl::Status Verify(const Result<std::string>& result, uint64_t index) {
  TOWLINE_RETURN_IF_ERROR(result.status());
  return bench::Verify(*result, index, kSmallBytes);
}

absl::Status SubmitOneByOne(Client& client, size_t tasks) {
  const GroupRef group = "one-by-one";
  std::vector<Future<std::string>> futures;
  futures.reserve(tasks);
  for (uint64_t index = 0; index < tasks; ++index) {
    futures.push_back(client.Submit<std::string>(group, kEchoHandler, Payload(index, kSmallBytes)));
  }
  for (uint64_t index = 0; index < tasks; ++index) {
    TOWLINE_RETURN_IF_ERROR(Verify(futures[index].Wait(), index));
  }
  return client.Release(group);
}

std::vector<Trial> Trials(const Settings& settings, FloorClient& floor, Cluster& cluster) {
  const size_t batches = settings.Scaled(1000);
  const size_t tasks = batches * kFloorBatch;
  const size_t submits = settings.Scaled(300'000);
  const size_t trips = settings.Scaled(1000);
  const size_t large = settings.Scaled(200);
  const auto map = [&cluster](size_t count, size_t bytes, bool durable) {
    return Rate(count, [=, &cluster] { return cluster.Map(count, bytes, durable); });
  };
  const auto launch = [&cluster, trips](bool durable) {
    return MedianMicros(trips, [&cluster, durable, index = uint64_t{0}]() mutable {
      const std::string input = Payload(++index, kSmallBytes);
      return Verify(cluster.client().Launch<std::string>(kEchoHandler, input, {.durable = durable}),
                    index);
    });
  };
  const auto deliver = [&cluster](size_t events, Audience audience) {
    return [=, &cluster] { return DeliverEvents(cluster, events, audience); };
  };
  const std::string unstalled = "events_unstalled_per_s";
  const std::string rate = "floor_items_per_s";
  const std::string trip = "floor_round_trip_us";
  const std::string bytes = "floor_mib_per_s";
  return {
      {{rate, "floor, batches of 1,024", 0, "items/s"},
       Rate(tasks,
            [&floor, batches] { return floor.Exchange(batches, kFloorBatch, kSmallBytes); })},
      {{"map_durable_tasks_per_s", "Map, durable", 0, "tasks/s", rate},
       map(tasks, kSmallBytes, true)},
      {{"map_tasks_per_s", "Map, not durable", 0, "tasks/s", rate}, map(tasks, kSmallBytes, false)},
      {{"submit_durable_tasks_per_s", "a Submit per task, durable", 0, "tasks/s", rate},
       Rate(submits, [&cluster, submits] { return SubmitOneByOne(cluster.client(), submits); })},
      {{"queue_hop_items_per_s", "one hop through a queue, durable", 0, "items/s", rate},
       Rate(tasks, [&cluster, tasks] { return HopThroughQueue(cluster, tasks); })},
      {{"events_durable_per_s", "events to one subscriber, durable", 0, "events/s", rate},
       deliver(tasks, {})},
      {{"events_fan_out_per_s", "events to 100 subscribers, deliveries", 0, "events/s", rate},
       deliver(settings.Scaled(50'000), {.subscribers = 100})},
      {{unstalled, "events to one subscriber, again", 0, "events/s"}, deliver(tasks, {})},
      {{"events_stalled_per_s", "beside a stalled subscriber", 0, "events/s", unstalled},
       deliver(tasks, {.with_stalled = true})},
      {{trip, "floor, round trip", 0, "us"},
       MedianMicros(trips, [&floor] { return floor.Exchange(1, 1, kSmallBytes); })},
      {{"round_trip_durable_us", "round trip, durable", 0, "us", trip}, launch(true)},
      {{"round_trip_us", "round trip, not durable", 0, "us", trip}, launch(false)},
      {{bytes, "floor, 1 MiB items", 0, "MiB/s"},
       Rate(large, [&floor, large] { return floor.Exchange(large, 1, kMiB); })},
      {{"large_durable_mib_per_s", "1 MiB items, durable", 0, "MiB/s", bytes},
       map(large, kMiB, true)},
      {{"large_mib_per_s", "1 MiB items, not durable", 0, "MiB/s", bytes}, map(large, kMiB, false)},
  };
}

absl::Status MeasureBesideFloor(const Settings& settings) {
  const std::string log = settings.folder + "/floor.log";
  TOWLINE_ASSIGN_OR_RETURN(Process relay, Process::Start({"bench", "relay"}, log));
  TOWLINE_ASSIGN_OR_RETURN(const std::string address, relay.AwaitAddress());
  TOWLINE_ASSIGN_OR_RETURN(const Process reflector,
                           Process::Start({"bench", "reflector", address}, log));
  TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<FloorClient> floor, FloorClient::Connect(address));
  TOWLINE_RETURN_IF_ERROR(floor->Exchange(1, 1, kSmallBytes));
  Cluster cluster(settings.folder);
  TOWLINE_RETURN_IF_ERROR(cluster.StartCoordinator());
  TOWLINE_RETURN_IF_ERROR(cluster.StartWorker());
  TOWLINE_RETURN_IF_ERROR(cluster.AwaitWorkers(1));

  // A floor and the trials that are compared with it take turns, so that a slow spell of the
  // machine falls on all of them alike.
  std::vector<Trial> trials = Trials(settings, *floor, cluster);
  for (auto first = trials.begin(); first != trials.end();) {
    const auto end = std::find_if(first + 1, trials.end(),
                                  [](const Trial& trial) { return trial.figure.baseline.empty(); });
    std::vector<std::vector<double>> samples(end - first);
    for (size_t round = 0; round < kRounds; ++round) {
      for (auto trial = first; trial != end; ++trial) {
        TOWLINE_ASSIGN_OR_RETURN(const double sample, trial->sample());
        samples[trial - first].push_back(sample);
      }
    }
    for (auto trial = first; trial != end; ++trial) {
      trial->figure.value = Median(samples[trial - first]);
      trial->figure.ratio = trial->figure.value / first->figure.value;
      TOWLINE_RETURN_IF_ERROR(settings.report(trial->figure));
    }
    first = end;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status MeasureSpeed(const Settings& settings) {
  TOWLINE_RETURN_IF_ERROR(MeasureBesideFloor(settings));
  TOWLINE_RETURN_IF_ERROR(MeasureInstanceCall(settings));
  TOWLINE_RETURN_IF_ERROR(MeasurePipeline(settings));
  TOWLINE_RETURN_IF_ERROR(MeasureStalledMemory(settings));
  TOWLINE_RETURN_IF_ERROR(MeasureMiddleware(settings));

  const size_t tasks = settings.Scaled(1'000'000);
  Cluster cluster(settings.folder);
  TOWLINE_RETURN_IF_ERROR(cluster.StartCoordinator());
  TOWLINE_RETURN_IF_ERROR(cluster.Enqueue("queued", tasks));
  TOWLINE_ASSIGN_OR_RETURN(const double bytes, cluster.coordinator().MemoryBytes("VmHWM"));
  return settings.report({"queued_peak_mb",
                          absl::StrCat("coordinator with ", tasks, " queued tasks"),
                          bytes / kBytesPerMegabyte, "MB"});
}

absl::Status PlayRole(const std::vector<std::string>& words) {
  if (words.size() == 1 && words[0] == "relay") return RunRelay();
  if (words.size() == 2 && words[0] == "reflector") return RunReflector(words[1]);
  if (size_t count = 0; words.size() == 4 && absl::SimpleAtoi(words[3], &count)) {
    if (words[0] == "fleet") return RunFleet(words[1], words[2], count);
    const Endpoint endpoint = {.address = words[1], .token_file = words[2]};
    if (words[0] == "publisher") return RunPublisher(endpoint, count);
    if (words[0] == "host") return RunHost(endpoint);
  }
  return absl::InvalidArgumentError("`towline bench` takes only flags");
}

}  // namespace towline::bench
