#ifndef TOWLINE_TESTS_SIMULATION_CALL_AUDIT_H_
#define TOWLINE_TESTS_SIMULATION_CALL_AUDIT_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "tests/simulation/ledger.h"
#include "tests/simulation/observer.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// Audits the replies on clients' streams, and enters what they acknowledge in the ledger.
class CallAudit : public Observer {
 public:
  CallAudit(World& world, Ledger& ledger) : world_(world), ledger_(ledger) {}

  void OnCall(core::PeerId peer, const v1::Call& call) override;
  void OnReply(core::PeerId peer, const v1::Reply& reply) override;

 private:
  struct OpenCall {
    std::shared_ptr<const v1::Call> call;

    core::PeerId peer = 0;

    // As known when the call came.
    Group* group = nullptr;
    uint64_t size = 0;
    bool released = false;
    bool may_lack_blob = false;
    bool repeats_request = false;

    bool answered = false;
  };

  void OnSubmitted(const v1::SubmitRequest& request, const v1::SubmitResponse& response);
  void OnResults(const v1::WaitAllResponse& response);
  void OnGroupInfo(const OpenCall& open, const v1::GroupInfo& info);
  bool MayRefuse(const OpenCall& open, absl::StatusCode code);

  World& world_;
  Ledger& ledger_;
  std::map<std::pair<core::PeerId, uint64_t>, OpenCall> calls_;

  std::set<std::string> submit_requests_;

  // The group's size when a Cancel first came, by request id.
  std::map<std::string, uint64_t> cancel_sizes_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_CALL_AUDIT_H_
