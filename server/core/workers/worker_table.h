#ifndef TOWLINE_SERVER_CORE_WORKERS_WORKER_TABLE_H_
#define TOWLINE_SERVER_CORE_WORKERS_WORKER_TABLE_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "server/core/workers/worker.h"

namespace towline::core {

// Owns the workers, connected or not, and finds them.
class WorkerTable {
 public:
  // By namespace and name.
  using Listing = absl::btree_map<std::pair<std::string, std::string>, Worker*>;

  // The name must be free.
  Worker& Add(std::string name_space, std::string name) {
    if (free_numbers_.empty()) {
      free_numbers_.push_back(workers_.size());
      workers_.emplace_back();
    }
    const WorkerNumber number = free_numbers_.back();
    free_numbers_.pop_back();
    Worker& worker = *(workers_[number] = std::make_unique<Worker>());
    worker.number = number;
    worker.name_space = std::move(name_space);
    worker.name = std::move(name);
    listing_[{worker.name_space, worker.name}] = &worker;
    return worker;
  }

  void Erase(const Worker& worker) {
    listing_.erase({worker.name_space, worker.name});
    free_numbers_.push_back(worker.number);
    workers_[free_numbers_.back()].reset();
  }

  // Null if there is none.
  Worker* Find(WorkerNumber number) const { return workers_[number].get(); }
  Worker* Find(const std::string& name_space, const std::string& name) const {
    const auto found = listing_.find({name_space, name});
    return found == listing_.end() ? nullptr : found->second;
  }

  const Listing& listing() const { return listing_; }

  // Notes that a worker may be able to take tasks, or has something to be told.
  void Stir(const Worker& worker) { stirred_.insert(worker.number); }
  absl::btree_set<WorkerNumber>& stirred() { return stirred_; }

 private:
  std::vector<std::unique_ptr<Worker>> workers_;  // By number.
  std::vector<WorkerNumber> free_numbers_;
  Listing listing_;
  absl::btree_set<WorkerNumber> stirred_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_WORKER_TABLE_H_
