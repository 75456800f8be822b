#ifndef TOWLINE_TESTS_SIMULATION_COORDINATOR_H_
#define TOWLINE_TESTS_SIMULATION_COORDINATOR_H_

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/core/core.h"
#include "tests/simulation/memory_store.h"
#include "tests/simulation/observer.h"
#include "tests/simulation/stream.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// Drives the real core as the server does, over a slow store, and crashes now and then. It audits
// the contract of core::Effects, and leaves the protocol to its observers, who see
// all namespaces but kInstancesNamespace.
class Coordinator {
 public:
  enum class Service { kWorker, kSession, kSessionWithoutAcknowledge };

  Coordinator(World& world, std::vector<Observer*> observers);

  // Returns null while the coordinator is down.
  std::shared_ptr<Stream> Connect(Service service, const std::string& name_space,
                                  Stream::Listener listener);

  // Uploads the blob that `packet` names, if any.
  void WriteBlob(const v1::Packet& packet);

  const MemoryStore& store() const { return store_; }

 private:
  struct Peer {
    Service service;
    std::string name_space;
    std::shared_ptr<Stream> stream;
    std::deque<MessagePtr> unread;
    bool writable = true;
  };

  void Start();
  void Crash();

  // Returns the core, ready for an input, and sees to it that a flush follows.
  core::Core& Input();
  void Read(core::PeerId id);
  std::span<Observer* const> ObserversOf(const Peer& peer) const;
  void Forget(core::PeerId id);

  void Flush();
  template <typename Message>
  void Write(core::Send<Message>& send);
  void Commit(core::Transaction transaction);
  void ApplyTransaction();
  void Load(core::RowId row);

  World& world_;
  const std::vector<Observer*> observers_;
  MemoryStore store_;
  core::PeerId last_peer_ = 0;

  std::unique_ptr<core::Core> core_;
  std::map<core::PeerId, Peer> peers_;
  std::optional<core::Transaction> transaction_;  // Until it is applied.
  bool committing_ = false;                       // Until the core is told so.
  bool serving_ = false;
  bool flush_due_ = false;
  absl::Time wake_time_;
  Lifetime process_;
  Lifetime alarm_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_COORDINATOR_H_
