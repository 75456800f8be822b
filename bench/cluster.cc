#include "bench/cluster.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "bench/measure.h"
#include "common/program.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/worker.h"

namespace towline::bench {
namespace {

// A benchmark has no outages to ride through.
constexpr absl::Duration kPatience = absl::Seconds(3);

constexpr absl::Duration kWorkerStartTimeout = absl::Seconds(60);

// Waits for the next result, which must be that of `index`.
absl::Status Expect(ResultStream<std::string>& results, uint64_t index, size_t item_bytes) {
  TOWLINE_ASSIGN_OR_RETURN(const std::optional<Result<std::string>> result, results.Next());
  if (!result.has_value()) return absl::DataLossError(absl::StrCat("item ", index, " is missing"));
  TOWLINE_RETURN_IF_ERROR(result->status());
  return Verify(**result, index, item_bytes);
}

}  // namespace

Cluster::Cluster(const std::string& parent_folder)
    : folder_(absl::StrCat(parent_folder, "/", RandomId())) {}

Cluster::~Cluster() {
  client_.reset();
  workers_.clear();
  coordinator_.reset();
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

absl::Status Cluster::StartCoordinator() {
  client_.reset();
  coordinator_.reset();
  TOWLINE_RETURN_IF_ERROR(CreateFolder(folder_));
  TOWLINE_ASSIGN_OR_RETURN(Process process,
                           Process::Start({"serve", "--listen", "127.0.0.1:0", "--data",
                                           folder_ + "/data", "--token-file", token_file()},
                                          folder_ + "/serve.log"));
  TOWLINE_ASSIGN_OR_RETURN(address_, process.AwaitAddress());
  coordinator_ = std::make_unique<Process>(std::move(process));
  TOWLINE_ASSIGN_OR_RETURN(Client client, Client::Connect(endpoint(), {.patience = kPatience}));
  client_ = std::make_unique<Client>(std::move(client));
  return absl::OkStatus();
}

absl::Status Cluster::StartWorker() {
  return AddWorker(Process::Start(
      {"worker", "--slots", "2", "--address", address_, "--token-file", token_file()},
      folder_ + "/worker.log"));
}

absl::Status Cluster::StartFleet(size_t streams) { return AddWorker(StartRole("fleet", streams)); }

absl::StatusOr<Process> Cluster::StartRole(const std::string& role, size_t count) const {
  return Process::Start({"bench", role, address_, token_file(), absl::StrCat(count)},
                        absl::StrCat(folder_, "/", role, ".log"));
}

absl::Status Cluster::AddWorker(absl::StatusOr<Process> started) {
  TOWLINE_ASSIGN_OR_RETURN(Process process, std::move(started));
  workers_.push_back(std::move(process));
  return absl::OkStatus();
}

absl::Status Cluster::AwaitWorkers(size_t count) {
  for (const absl::Time deadline = absl::Now() + kWorkerStartTimeout; absl::Now() < deadline;) {
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::WorkerInfo> workers, client_->ListWorkers());
    if (workers.size() >= count) return absl::OkStatus();
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::DeadlineExceededError(absl::StrCat(count, " worker(s) did not connect"));
}

void Cluster::StopWorkers() {
  for (Process& worker : workers_) worker.Stop(SIGTERM);
  workers_.clear();
}

absl::StatusOr<absl::Duration> Cluster::CpuTime() const {
  TOWLINE_ASSIGN_OR_RETURN(absl::Duration total, coordinator_->CpuTime());
  for (const Process& worker : workers_) {
    TOWLINE_ASSIGN_OR_RETURN(const absl::Duration time, worker.CpuTime());
    total += time;
  }
  return total;
}

double Cluster::DiskBytes() const {
  uint64_t total = 0;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator file(folder_ + "/data", error), end;
       file != end; file.increment(error)) {
    const uint64_t bytes = file->file_size(error);
    if (!error) total += bytes;
  }
  return static_cast<double>(total);
}

absl::Status Cluster::Map(size_t tasks, size_t item_bytes, bool durable) {
  MapStream<std::string> map = client_->StartMap<std::string>(kEchoHandler, {.durable = durable});
  uint64_t pushed = 0;
  for (uint64_t index = 0; index < tasks; ++index) {
    // Reading all that is at hand first leaves room for a run of pushes.
    if (pushed < tasks && !map.ready()) {
      while (pushed < tasks && !map.full()) {
        TOWLINE_RETURN_IF_ERROR(map.Push(Payload(pushed++, item_bytes)));
      }
      if (pushed == tasks) map.Finish();
    }
    TOWLINE_RETURN_IF_ERROR(Expect(map, index, item_bytes));
  }
  return absl::OkStatus();
}

absl::Status Cluster::Enqueue(const std::string& group, size_t tasks) {
  constexpr size_t kTasksPerCall = 100'000;
  for (uint64_t index = 0; index < tasks;) {
    std::vector<std::string> inputs(std::min(kTasksPerCall, tasks - index));
    for (std::string& input : inputs) input = Payload(index++, kSmallBytes);
    TOWLINE_RETURN_IF_ERROR(client_->Enqueue(group, kEchoHandler, inputs).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Cluster::Collect(const std::string& group, size_t tasks) {
  ResultStream<std::string> results = client_->Results<std::string>(group);
  TOWLINE_RETURN_IF_ERROR(Expect(results, 0, kSmallBytes));
  const Stopwatch stopwatch;
  for (uint64_t index = 1; index < tasks; ++index) {
    TOWLINE_RETURN_IF_ERROR(Expect(results, index, kSmallBytes));
  }
  return static_cast<double>(tasks - 1) / stopwatch.seconds();
}

absl::Status RunFleet(const std::string& address, const std::string& token_file, size_t streams) {
  RaiseOpenFileLimit();
  std::list<Worker> workers;
  while (workers.size() < streams) {
    Worker& worker = workers.emplace_back(
        WorkerOptions{.endpoint = {.address = address, .token_file = token_file}, .slots = 1});
    TOWLINE_RETURN_IF_ERROR(worker.Start());
  }
  return workers.empty() ? absl::OkStatus() : workers.front().Wait();
}

}  // namespace towline::bench
