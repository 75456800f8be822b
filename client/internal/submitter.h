// Gathers tasks into Submit calls, and keeps what a client must know about the groups it adds to.

#ifndef TOWLINE_CLIENT_INTERNAL_SUBMITTER_H_
#define TOWLINE_CLIENT_INTERNAL_SUBMITTER_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/future.h"
#include "client/internal/backend.h"
#include "client/internal/promises.h"
#include "client/internal/requests.h"
#include "client/internal/session.h"
#include "client/options.h"

namespace towline::client_internal {

class Batch;

// Hears the answers to the batches of a Map, with the session's lock held.
class MapListener {
 public:
  virtual ~MapListener() = default;

  // `first_place` is how many tasks the lane had before these.
  virtual void OnAccepted(uint64_t first_place, size_t count,
                          const v1::SubmitResponse& receipt) = 0;
  virtual void OnRefused(const absl::Status& status) = 0;
};

// One line of batches into one group. The session's lock guards it.
struct Lane {
  Lane(uint64_t lane_id, GroupRef group_ref);

  // With `by_id` it names the group by its id, once that is known.
  void WriteAddress(bool by_id, v1::GroupRef& out) const;

  const uint64_t id;  // From 1, in one client.
  const GroupRef group;
  const std::string token;  // Of an anonymous group.
  uint64_t group_id = 0;    // Once it is known.

  // Whether the lane means one group only. Otherwise a name that has become free makes a new one.
  bool pinned = false;

  // If it is set, the tasks are numbered from here, which makes their batches safe to repeat.
  std::optional<uint64_t> first_index;

  uint64_t size = 0;
  Reach reach = Reach::kUnsent;  // kSent once any batch has been.
  std::list<Batch*> unanswered;  // Oldest first.
  Batch* newest = nullptr;       // While it may take more.

  // It is anonymous, and a batch was refused. Those behind that one gather by their first place,
  // and are sent again once all are answered.
  struct Bounce {
    std::shared_ptr<Batch> batch;
    absl::Status refusal;
  };
  bool broken = false;
  std::multimap<uint64_t, Bounce> bounced;

  // How many tasks the group has, unless a batch has ended without telling.
  std::optional<uint64_t> accepted = 0;

  // A Map has a lane of its own and listens to it. All other lanes serve futures.
  bool for_map = false;
  MapListener* listener = nullptr;
  Tracker::Following following;
};

// A task on its way into a batch.
struct Submission {
  const Recipe& recipe;
  Input* input = nullptr;  // With none, the batch only creates or seals the group.
  const std::string* key = nullptr;
  std::optional<uint64_t> index;
  std::vector<Slot> edges;  // The tasks of its own lane that it depends on.

  // Tasks share a batch only if their `company` is equal. Where a task could be refused for its own
  // sake, a value from Submitter::NewCompany keeps it from taking other calls' tasks with it.
  uint64_t company = 0;

  bool wants_result = false;
  bool seal = false;

  // The tasks of its company share one batch, whatever its size. Add them under one lock.
  bool whole = false;
};

// Methods need the session's lock unless they say otherwise.
class Submitter {
 public:
  explicit Submitter(std::shared_ptr<Backend> backend);

  const std::shared_ptr<Backend>& backend() const { return backend_; }
  Session& session() const { return backend_->session; }
  Tracker& tracker() { return tracker_; }

  // Fails once Close has begun. No task may be added then.
  absl::Status CheckOpen() const { return closing_ ? ClosedError() : absl::OkStatus(); }

  // Waits until there is room for another task, or `map` is closed. Then calls CheckOpen.
  absl::Status AwaitRoom(Session::Lock& lock, absl::Time deadline, const Lane* map = nullptr);

  // The batches behind one that an anonymous group refused are sent again. This waits until a
  // pinned task that is added under the same lock cannot overtake any of them: until they are sent,
  // and until the pinned batches of any other anonymous lane are answered.
  absl::Status AwaitOrder(Session::Lock& lock, const GroupRef& group, bool durable,
                          absl::Time deadline);

  uint64_t NewCompany() { return ++last_company_; }

  // Whether each of its edges is a task of the anonymous lane that it would join now.
  bool MayAddEdges(const Submission& submission) const;

  // Adds a task to the lane that all futures of `group` share.
  AnyFuture Add(const GroupRef& group, const Submission& submission);

  // Adds a task to a lane, in a new batch or in its newest. Returns that batch.
  Batch& Add(const std::shared_ptr<Lane>& lane, const Submission& submission);

  // An anonymous group that is made here is released by CloseLane or by Close, and its batches are
  // not sent any more.
  std::shared_ptr<Lane> OpenLane(const GroupRef& group);
  void CloseLane(const std::shared_ptr<Lane>& lane);

  std::vector<std::string> groups() const;
  void ForgetGroup(const GroupRef& group);

  // See Client::Close. Takes the lock itself.
  absl::Status Close(absl::Time deadline) ABSL_LOCKS_EXCLUDED(close_mutex_);

 private:
  friend class Batch;

  struct Made {
    uint64_t order;
    uint64_t group_id = 0;  // Until a batch is accepted.
  };

  const std::shared_ptr<Lane>& SharedLane(const GroupRef& group, bool durable);
  void Sweep();
  void Send(const std::shared_ptr<Batch>& batch, const std::shared_ptr<Lane>& lane);
  void SendBounced(Lane& lane);
  bool IsIdle(const Lane& lane) const;
  void Reject(Batch& batch, const absl::Status& status);
  void OnWithdrawn(Batch& batch, size_t memory_bytes);
  void OnAnswered(Batch& batch);
  void OnAccepted(Batch& batch, const v1::SubmitResponse& receipt);
  void OnRefused(const std::shared_ptr<Batch>& batch, const absl::Status& status);

  const std::shared_ptr<Backend> backend_;
  Tracker tracker_;

  absl::Mutex close_mutex_;
  bool closing_ = false;
  uint64_t last_company_ = 0;
  uint64_t last_lane_id_ = 0;
  size_t unaccepted_bytes_ = 0;
  size_t stranded_batches_ = 0;  // Unanswered, in broken lanes.
  absl::CondVar batch_answered_;

  // Of all batches of pinned tasks only this one takes more, which keeps their order across lanes.
  const Batch* newest_pinned_ = nullptr;
  size_t awaiting_order_ = 0;  // Threads in AwaitOrder.

  absl::flat_hash_map<GroupRef, std::shared_ptr<Lane>> lanes_;
  size_t sweep_size_ = 0;
  std::array<std::shared_ptr<Lane>, 2> anonymous_;  // By durability.
  absl::flat_hash_set<std::shared_ptr<Lane>> to_release_;

  absl::flat_hash_map<std::string, Made> made_;
  uint64_t last_made_ = 0;
};

}  // namespace towline::client_internal

#endif  // TOWLINE_CLIENT_INTERNAL_SUBMITTER_H_
