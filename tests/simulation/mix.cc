#include "tests/simulation/mix.h"

#include "common/limits.h"

namespace towline::simulation {

Mix Mix::Draw(Random& random) {
  const auto sometimes = [&](double most) {
    return random.Chance(0.5) ? 0 : most / random.OneOf({1, 2, 5});
  };
  const auto millis = [&](std::initializer_list<int> choices) {
    return absl::Milliseconds(random.OneOf(choices));
  };

  Mix mix;
  mix.options.cache_bytes = random.OneOf<size_t>({0, 300, 4 * kKiB, 64 * kMiB});
  mix.options.max_parked = random.OneOf<size_t>({1, 2, 256});
  mix.options.blob_grace = absl::Seconds(random.OneOf({1, 20, 300}));

  mix.workers = random.Between(1, 4);
  mix.clients = random.Between(1, 2);
  mix.jobs_per_client = random.Between(1, 4);
  mix.tasks_per_submit = random.OneOf({1, 3, 3, 8, 8, 30});
  mix.topics = random.OneOf({0, 0, 1, 3});
  mix.nodes = random.OneOf({0, 0, 0, 1, 2, 3});
  mix.stages = random.OneOf({0, 0, 0, 1, 1, 2});
  mix.instances = random.OneOf({0, 0, 0, 1, 3});
  mix.graph_rounds = random.OneOf({0, 0, 1, 3});
  mix.sweep_tasks = random.OneOf({0, 0, 3, 12});
  mix.actors = random.OneOf({0, 0, 1, 3});
  mix.packed = random.Chance(0.5);

  mix.latency = millis({1, 5, 30});
  mix.disk_time = millis({1, 10, 50});
  mix.task_time = millis({0, 1, 20, 500});
  mix.think_time = millis({1, 100, 5000});
  mix.packet_bytes = random.OneOf<size_t>({0, 40, 2 * kKiB});
  if (random.Chance(0.004)) {
    mix.packet_bytes = kMaxPacketBytes - kKiB;
    mix.clients = mix.jobs_per_client = 1;
    mix.tasks_per_submit = 5;
  }

  mix.faults = random.OneOf({0, 2, 6, 15, 40});
  mix.coordinator_crash = sometimes(0.05);
  mix.worker_crash = sometimes(0.15);
  mix.drain = sometimes(0.1);
  mix.client_crash = sometimes(0.1);
  mix.cut = sometimes(0.06);
  mix.stall = sometimes(0.02);
  mix.partition = sometimes(0.8);
  mix.unreadable = sometimes(0.2);

  mix.failing = sometimes(0.6);
  mix.slow = sometimes(0.2);
  mix.deadly = sometimes(0.06);
  mix.invalid_output = sometimes(0.04);
  mix.blob = sometimes(0.4);
  mix.stand_in = random.OneOf({0.0, 0.5, 1.0});

  mix.nested = sometimes(0.4);
  mix.shared = sometimes(1);
  mix.timeout = sometimes(0.6);
  mix.at_most_once = sometimes(0.6);
  mix.priority = sometimes(1);
  mix.labels = sometimes(0.5);
  mix.resources = sometimes(0.6);
  mix.dependencies = sometimes(0.9);

  mix.anonymous = sometimes(1);
  mix.not_durable = sometimes(0.6);
  mix.short_keep = sometimes(0.8);
  mix.cancel = sometimes(0.8);
  mix.retry = sometimes(1);
  mix.early_release = sometimes(0.5);

  mix.prefetch = random.OneOf({0.0, 0.5, 1.0});
  mix.adoption = random.OneOf({0.0, 0.5, 1.0, 1.0});
  mix.sick = sometimes(0.3);
  return mix;
}

}  // namespace towline::simulation
