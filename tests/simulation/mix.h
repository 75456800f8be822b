#ifndef TOWLINE_TESTS_SIMULATION_MIX_H_
#define TOWLINE_TESTS_SIMULATION_MIX_H_

#include <cstddef>

#include "absl/time/time.h"
#include "server/core/options.h"
#include "tests/simulation/random.h"

namespace towline::simulation {

// What one run is made of. Each seed turns most features and faults off and a few far up, which
// reaches more corners than a little of everything does. Every double is a probability.
struct Mix {
  static Mix Draw(Random& random);

  core::Options options;

  int workers = 0;
  int clients = 0;
  int jobs_per_client = 0;
  int tasks_per_submit = 0;
  int topics = 0;
  int nodes = 0;   // Of the team.
  int stages = 0;  // That compete in the pipeline.
  int instances = 0;
  int graph_rounds = 0;
  int sweep_tasks = 0;
  int actors = 0;
  bool packed = false;  // See packer.h.

  // Upper bounds, when nothing stalls.
  absl::Duration latency;
  absl::Duration disk_time;
  absl::Duration task_time;
  absl::Duration think_time;
  size_t packet_bytes = 0;

  // Faults stop after this many.
  int faults = 0;
  double coordinator_crash = 0;  // For each flush.
  double worker_crash = 0;       // For each task started.
  double drain = 0;              // For each task started.
  double client_crash = 0;       // For each step of a job.
  double cut = 0;                // For each message.
  double stall = 0;              // For each delay.
  double partition = 0;          // For each broken stream.
  double unreadable = 0;         // For each stand-in that the core reads.

  // For each task.
  double failing = 0;
  double slow = 0;
  double deadly = 0;
  double invalid_output = 0;
  double blob = 0;

  // For each blob.
  double stand_in = 0;

  // For each Submit.
  double nested = 0;
  double shared = 0;
  double timeout = 0;
  double at_most_once = 0;
  double priority = 0;
  double labels = 0;
  double resources = 0;
  double dependencies = 0;

  // For each job.
  double anonymous = 0;
  double not_durable = 0;
  double short_keep = 0;
  double cancel = 0;
  double retry = 0;
  double early_release = 0;

  // For each worker.
  double prefetch = 0;
  double adoption = 0;
  double sick = 0;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_MIX_H_
