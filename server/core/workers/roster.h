#ifndef TOWLINE_SERVER_CORE_WORKERS_ROSTER_H_
#define TOWLINE_SERVER_CORE_WORKERS_ROSTER_H_

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "server/core/base/context.h"
#include "server/core/base/notices.h"
#include "server/core/effects.h"
#include "server/core/tasks/group_table.h"
#include "server/core/tasks/lifecycle.h"
#include "server/core/tasks/pin_table.h"
#include "server/core/workers/attempts.h"
#include "server/core/workers/scheduler.h"
#include "server/core/workers/worker.h"
#include "server/core/workers/worker_table.h"

namespace towline::core {

// The comings and goings of workers: their streams, their grace periods, and after a restart the
// wait for those that may still hold tasks.
class Roster {
 public:
  Roster(Context& context, GroupTable& groups, WorkerTable& workers, PinTable& pin_table,
         Notices& notices, Effects& effects, Scheduler& scheduler, Lifecycle& lifecycle,
         Attempts& attempts)
      : context_(context),
        groups_(groups),
        workers_(workers),
        pin_table_(pin_table),
        notices_(notices),
        effects_(effects),
        scheduler_(scheduler),
        lifecycle_(lifecycle),
        attempts_(attempts) {}

  // As in Core.
  void Open(PeerId peer, std::string name_space);
  void OnRequest(PeerId peer, const v1::WorkRequest& request);
  void OnWritable(PeerId peer);
  void OnClosed(PeerId peer);
  void OnCommitted();

  absl::Status Drain(const std::string& name_space, const std::string& name);

  // Removes a hosted worker whose host has ended.
  void Evict(Worker& worker);

  // Adds a worker that was known before a restart.
  Worker& Restore(RowId row, const records::Worker& record);

  // Admits a recovered chunk once no worker of the namespace is awaited any more.
  void AdmitWhenWorkersAreBack(const std::string& name_space, TaskKey first_task);

  size_t awaited_workers(const std::string& name_space) const;

  // Whether a worker holds the task, or one that is still awaited after a restart may.
  bool MayBeHeld(const TaskHandle& task) const;

  // Adds the worker's next message, if it has one, to the effects.
  void Send(Worker& worker);

 private:
  struct Stream {
    std::string name_space;
    Worker* worker = nullptr;  // Until its hello.
  };

  struct Vigil {
    size_t workers = 0;
    std::vector<TaskKey> chunks;
  };

  absl::Status Join(PeerId peer, const v1::Hello& hello);
  Worker& Add(const std::string& name_space, const std::string& name, uint64_t incarnation,
              std::optional<TaskKey> host);
  void Save(Worker& worker);
  void OnGoodbye(Worker& worker);
  void Close(PeerId peer, absl::Status status);
  void Disconnect(Worker& worker);
  void StartGrace(Worker& worker);
  void StopAwaiting(Worker& worker);
  void Remove(Worker& worker, bool said_goodbye);
  void FailHost(const Worker& worker);

  Context& context_;
  GroupTable& groups_;
  WorkerTable& workers_;
  PinTable& pin_table_;
  Notices& notices_;
  Effects& effects_;
  Scheduler& scheduler_;
  Lifecycle& lifecycle_;
  Attempts& attempts_;

  absl::flat_hash_map<PeerId, Stream> streams_;
  absl::flat_hash_map<std::string, Vigil> vigils_;  // By namespace.
  absl::btree_set<WorkerNumber> waiting_for_commit_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_ROSTER_H_
