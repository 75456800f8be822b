#ifndef TOWLINE_BENCH_CLUSTER_H_
#define TOWLINE_BENCH_CLUSTER_H_

#include <cstddef>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "bench/process.h"
#include "client/client.h"

namespace towline::bench {

// A coordinator and workers, each a process with its default settings, in a new folder that goes
// with them.
class Cluster {
 public:
  explicit Cluster(const std::string& parent_folder);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  // Starts the coordinator, and connects the client. If one is running, it is killed first.
  absl::Status StartCoordinator();

  // Starts a process with a worker of two slots, or with `streams` workers of one each.
  absl::Status StartWorker();
  absl::Status StartFleet(size_t streams);
  absl::Status AwaitWorkers(size_t count);
  void StopWorkers();

  // Starts `towline bench ROLE ADDRESS TOKEN_FILE COUNT`.
  absl::StatusOr<Process> StartRole(const std::string& role, size_t count) const;

  // These need StartCoordinator.
  Endpoint endpoint() const { return {.address = address_, .token_file = token_file()}; }
  Client& client() { return *client_; }
  const Process& coordinator() const { return *coordinator_; }

  // Of the coordinator and the workers together.
  absl::StatusOr<absl::Duration> CpuTime() const;
  double DiskBytes() const;

  // A Map of echo tasks, which pushes inputs as results come, and checks each.
  absl::Status Map(size_t tasks, size_t item_bytes, bool durable);

  // Adds small echo tasks to a new durable group; and reads and checks their results, and returns
  // how many came per second after the first.
  absl::Status Enqueue(const std::string& group, size_t tasks);
  absl::StatusOr<double> Collect(const std::string& group, size_t tasks);

 private:
  absl::Status AddWorker(absl::StatusOr<Process> started);
  std::string token_file() const { return folder_ + "/token"; }

  const std::string folder_;
  std::string address_;
  std::unique_ptr<Process> coordinator_;
  std::list<Process> workers_;
  std::unique_ptr<Client> client_;
};

// The body of StartFleet's process. It runs until it is killed.
absl::Status RunFleet(const std::string& address, const std::string& token_file, size_t streams);

}  // namespace towline::bench

#endif  // TOWLINE_BENCH_CLUSTER_H_
