#ifndef TOWLINE_TESTS_SIMULATION_OBSERVER_H_
#define TOWLINE_TESTS_SIMULATION_OBSERVER_H_

#include <string>

#include "server/core/effects.h"
#include "tests/simulation/workload.h"

namespace towline::simulation {

// Sees what enters and leaves the core, at the moment that it does. An audit is an observer: what
// the core has sent counts as seen, even if the network then loses it.
class Observer {
 public:
  virtual ~Observer() = default;

  // Whether it is to see the messages of streams in this namespace.
  virtual bool Watches(const std::string& name_space) const {
    return name_space != kInstancesNamespace && name_space != kGraphsNamespace &&
           name_space != kSweepNamespace && name_space != kActorsNamespace;
  }

  // The core is gone, and every stream with it.
  virtual void OnCrash() {}
  virtual void OnRecovered() {}

  virtual void OnCall(core::PeerId, const v1::Call&) {}
  virtual void OnReply(core::PeerId, const v1::Reply&) {}
  virtual void OnWorkRequest(core::PeerId, const std::string& /*name_space*/,
                             const v1::WorkRequest&) {}
  virtual void OnWorkResponse(core::PeerId, const v1::WorkResponse&) {}

  // Whichever side ended it.
  virtual void OnStreamEnded(core::PeerId) {}

  // The store has taken a transaction.
  virtual void OnStored() {}

  virtual void OnBlobWritten(const std::string& /*digest*/, bool /*leased*/) {}
  virtual void OnBlobLost(const std::string& /*digest*/) {}
  virtual void OnBlobDeleted(const std::string& /*digest*/) {}
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_OBSERVER_H_
