#ifndef TOWLINE_TESTS_SIMULATION_GRAPH_WORKER_H_
#define TOWLINE_TESTS_SIMULATION_GRAPH_WORKER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "tests/simulation/adopting_worker.h"
#include "tests/simulation/coordinator.h"
#include "tests/simulation/graph.h"
#include "tests/simulation/session.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// Runs the tasks of a graph, and audits that each has its blobs from its start to its end. It
// leases an output until the outcome is acknowledged. It never dies, so no task of it is lost.
class GraphWorker {
 public:
  GraphWorker(World& world, Coordinator& coordinator, const Graph& graph);

  // Whether it leases nothing, and runs only blocked tasks.
  bool is_at_rest() const;

  // Says goodbye, until that is answered.
  void Leave() { worker_.Leave(); }
  bool has_left() const { return worker_.has_left(); }

 private:
  struct Held {
    uint64_t attempt_id = 0;
    const Graph::Node* node = nullptr;
    std::vector<v1::BlobRef> blobs;  // That it reads.
    bool cancelled = false;
    std::optional<v1::Outcome> outcome;
  };

  AdoptingWorker::Handlers MakeHandlers();
  void Begin(const v1::Batch& batch, const v1::Assignment& task);
  void Work(Held& held);

  World& world_;
  Coordinator& coordinator_;
  const Graph& graph_;
  Session session_;
  std::map<uint64_t, Held> held_;  // Until their outcomes are acknowledged.
  AdoptingWorker worker_;
  Lifetime lifetime_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_GRAPH_WORKER_H_
