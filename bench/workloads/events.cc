#include "bench/workloads/events.h"

#include <algorithm>
#include <cstdint>
#include <list>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "bench/rig/compare.h"
#include "client/middleware/chain.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::bench {
namespace {

constexpr char kTopic[] = "bench";

// After this long without an event, the publisher is taken to have failed.
constexpr absl::Duration kSilence = absl::Seconds(30);

// A subscriber with a connection of its own.
struct Subscriber {
  absl::Status Start(const Endpoint& endpoint) {
    TOWLINE_ASSIGN_OR_RETURN(client, Client::Connect(endpoint));
    TOWLINE_ASSIGN_OR_RETURN(events, client->Subscribe<std::string>({kTopic}));
    return absl::OkStatus();
  }

  absl::Status Read(size_t count, const Stopwatch& clock) {
    for (uint64_t index = 0; index < count; ++index) {
      const absl::Time deadline = events->ready() ? absl::InfiniteFuture() : absl::Now() + kSilence;
      TOWLINE_ASSIGN_OR_RETURN(const Event<std::string> event, events->Next(deadline));
      TOWLINE_RETURN_IF_ERROR(Verify(event.value(), index, kSmallBytes));
      if (index == 0) first_seconds = clock.seconds();
    }
    return absl::OkStatus();
  }

  std::optional<Client> client;
  std::optional<Subscription<std::string>> events;
  absl::Status status;
  double first_seconds = 0;
};

absl::Status PublishAll(Client& client, uint64_t first, uint64_t end, size_t event_bytes) {
  for (uint64_t index = first; index < end; ++index) {
    TOWLINE_RETURN_IF_ERROR(client.Publish(kTopic, Payload(index, event_bytes)));
  }
  return client.Flush();
}

absl::Status MeasureStalledMemory(const Settings& settings) {
  const size_t events = settings.Scaled(512 * kKiB);
  Cluster cluster(settings.folder);
  TOWLINE_RETURN_IF_ERROR(cluster.StartCoordinator());
  Subscriber stalled;
  TOWLINE_RETURN_IF_ERROR(stalled.Start(cluster.endpoint()));
  TOWLINE_RETURN_IF_ERROR(PublishAll(cluster.client(), 0, events, kKiB));
  TOWLINE_ASSIGN_OR_RETURN(const double bytes, cluster.coordinator().MemoryBytes("VmHWM"));
  return settings.report({"stalled_peak_mb",
                          absl::StrCat("coordinator with ", events / kKiB, " MiB of unread events"),
                          "MB", bytes / kBytesPerMegabyte});
}

}  // namespace

absl::StatusOr<double> DeliverEvents(Cluster& cluster, size_t events, Audience audience) {
  Subscriber stalled;
  if (audience.with_stalled) {
    // Until its window is full, it takes events as any other does. Larger ones would be blobs.
    constexpr size_t kBytes = kLargeValueBytes / 2;
    TOWLINE_RETURN_IF_ERROR(stalled.Start(cluster.endpoint()));
    TOWLINE_RETURN_IF_ERROR(PublishAll(cluster.client(), 0, kWaitWindowBytes / kBytes + 1, kBytes));
  }
  std::vector<Subscriber> subscribers(audience.subscribers);
  for (Subscriber& one : subscribers) TOWLINE_RETURN_IF_ERROR(one.Start(cluster.endpoint()));

  const Stopwatch clock;
  TOWLINE_ASSIGN_OR_RETURN(const Process publisher, cluster.StartRole("publisher", events));
  {
    std::list<std::jthread> readers;
    for (Subscriber& one : subscribers) {
      readers.emplace_back([&] { one.status = one.Read(events, clock); });
    }
  }
  const double end_seconds = clock.seconds();
  double start_seconds = end_seconds;
  for (const Subscriber& one : subscribers) {
    TOWLINE_RETURN_IF_ERROR(one.status);
    start_seconds = std::min(start_seconds, one.first_seconds);
  }
  TOWLINE_RETURN_IF_ERROR(cluster.client().DeleteTopic(kTopic));
  return static_cast<double>((events - 1) * subscribers.size()) / (end_seconds - start_seconds);
}

absl::Status RunPublisher(const Endpoint& endpoint, size_t events) {
  TOWLINE_ASSIGN_OR_RETURN(Client client, Client::Connect(endpoint));
  // The first event goes alone and starts the clock, which leaves out the start of this process.
  TOWLINE_RETURN_IF_ERROR(PublishAll(client, 0, 1, kSmallBytes));
  return PublishAll(client, 1, events, kSmallBytes);
}

absl::Status MeasureStalledSubscriber(const Settings& settings) {
  TOWLINE_RETURN_IF_ERROR(MeasureStalledMemory(settings));
  const size_t events = settings.Scaled(500'000);
  Cluster cluster(settings.folder);
  TOWLINE_RETURN_IF_ERROR(cluster.StartCoordinator());
  return Compare(settings, kRounds,
                 {TrialOf({"events_unstalled_per_s", "events to one subscriber", "events/s"},
                          [&] { return DeliverEvents(cluster, events, {}); }),
                  TrialOf({"events_stalled_per_s", "beside a stalled subscriber", "events/s"},
                          [&] { return DeliverEvents(cluster, events, {.with_stalled = true}); })});
}

absl::Status MeasureMiddleware(const Settings& settings) {
  constexpr double kNanosPerSecond = 1e9;
  const size_t steps = settings.Scaled(1'000'000);
  const auto run = [steps] {
    size_t halves = 0;
    middleware::Chain chain;
    chain.Use([&halves](middleware::Context& /*context*/) { ++halves; });
    chain.Use([&halves](middleware::Context& /*context*/) -> middleware::Halves {
      ++halves;
      co_yield {};
      ++halves;
    });
    TOWLINE_RETURN_IF_ERROR(chain.Run(static_cast<int64_t>(steps)));
    return halves == 3 * steps ? absl::OkStatus() : absl::DataLossError("a half was not run");
  };
  TOWLINE_ASSIGN_OR_RETURN(const double seconds, MedianSeconds(kRounds, run));
  return settings.report({"middleware_step_ns", "a step of two local middlewares", "ns",
                          seconds * kNanosPerSecond / static_cast<double>(steps)});
}

}  // namespace towline::bench
