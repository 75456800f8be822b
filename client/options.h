// The options of the client's calls: plain structs for designated initialisers, `{.retries = 2}`.
// proto/towline/v1/ specifies the fields of the same names.

#ifndef TOWLINE_CLIENT_OPTIONS_H_
#define TOWLINE_CLIENT_OPTIONS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "client/codec.h"
#include "client/future.h"
#include "common/limits.h"
#include "towline/v1/task.pb.h"

namespace towline {

// Which group a call is about. A string converts to the group of that name.
class GroupRef {
 public:
  enum class Kind : uint8_t { kAnonymous, kName, kId, kChildren };

  // NOLINTBEGIN(google-explicit-constructor): `client.Submit("thumbs", ...)`.
  GroupRef(std::string name) : kind_(Kind::kName), name_(std::move(name)) {}
  GroupRef(const char* name) : GroupRef(std::string(name)) {}
  // NOLINTEND(google-explicit-constructor)

  // A group that only this client knows, and that ends with it. Only for submitting.
  static GroupRef Anonymous() { return {Kind::kAnonymous, 0, 0}; }

  static GroupRef Id(uint64_t id) { return {Kind::kId, id, 0}; }

  // The children of a running task.
  static GroupRef ChildrenOf(const v1::TaskRef& parent) {
    return {Kind::kChildren, parent.group_id(), parent.index()};
  }

  Kind kind() const { return kind_; }
  const std::string& name() const { return name_; }

  // The group's id, or the parent's group id and index.
  uint64_t id() const { return id_; }
  uint64_t parent_index() const { return parent_index_; }

  bool operator==(const GroupRef&) const = default;

  template <typename H>
  friend H AbslHashValue(H hash, const GroupRef& group) {
    return H::combine(std::move(hash), group.kind_, group.name_, group.id_, group.parent_index_);
  }

 private:
  GroupRef(Kind kind, uint64_t id, uint64_t parent_index)
      : kind_(kind), id_(id), parent_index_(parent_index) {}

  Kind kind_;
  std::string name_;
  uint64_t id_ = 0;
  uint64_t parent_index_ = 0;
};

// Called on a thread that is about to block for a result, with true, and with false before it goes
// on. No lock is held. A worker uses it to give up a task's slot while the task waits.
using BlockHook = std::function<void(bool blocked)>;

struct ClientOptions {
  // How long Connect waits for a coordinator that neither answers nor refuses.
  absl::Duration connect_timeout = absl::Seconds(10);

  // How long a call rides through an outage of the coordinator. Then it fails with the cause.
  absl::Duration patience = absl::Minutes(1);

  // Whether groups are durable where a call does not say.
  bool durable = true;

  // Submitting waits while this much is not yet accepted, and so does publishing.
  size_t max_unaccepted_bytes = 16 * kMiB;

  BlockHook on_block;

  // Keep the blobs that have to be fetched in the machine's cache, as a worker does.
  bool cache_blobs = false;
};

// One run of a worker. With no incarnation: whichever has the name when the call is accepted.
struct WorkerRef {
  std::string name;
  uint64_t incarnation = 0;

  bool operator==(const WorkerRef&) const = default;
};

// The queue into which a generator's items go. It must exist.
struct YieldTo {
  std::string queue;

  // Every attempt yields the same items, so the task may be run again. Otherwise it never is.
  bool deterministic = false;
};

// At most `running` of the namespace's tasks with this key run at once. See v1::Cap.
struct Cap {
  std::string key;
  uint32_t running = 1;
};

// For every call that adds tasks.
struct SubmitOptions {
  // How often a task is run again after an error or a time-out, and the wait before the first
  // time (100 ms), which then doubles.
  uint32_t retries = 0;
  std::optional<absl::Duration> retry_backoff;

  // How often it is run again after killing its worker (3).
  std::optional<uint32_t> loss_retries;

  // The longest that one attempt may run.
  absl::Duration timeout = absl::InfiniteDuration();

  bool at_most_once = false;
  int32_t priority = 0;
  std::map<std::string, std::string> required_labels;
  std::map<std::string, uint32_t> resources;
  std::optional<Cap> cap;

  // For tasks that mostly wait: they hold their resources, but no slot.
  bool without_slot = false;

  // What the tasks do, for people. `towline status` counts them by it.
  std::string title;

  // Values for TaskContext::secrets, which no call shows, and which go with their group. At most
  // 128 KiB.
  std::map<std::string, std::string> secrets;

  // Pins the tasks: all to one worker, or each input to the worker at its place, which is accepted
  // whole or not at all and is not for a streaming Map. client/instance.h builds on it.
  std::vector<WorkerRef> workers;

  // Makes the tasks generators. See TaskContext::Yield.
  std::optional<YieldTo> yield_to;

  // Given to every task beside its input, and sent once per batch: ToPacket or PackArguments.
  std::optional<Packet> shared;

  // Tasks that must succeed first. The call waits until those that are futures are accepted,
  // unless it adds anonymous tasks that depend only on this client's anonymous futures.
  std::vector<Dependency> dependencies;

  // Either finds tasks that the group already has, instead of adding them again: a key for each
  // input, or the index that the first input is to have. Not for anonymous groups.
  std::vector<std::string> keys;
  std::optional<uint64_t> first_index;

  // A task that is found by its key counts as the same, whatever its content.
  bool match_keys_only = false;

  // Fail with ALREADY_EXISTS unless these `secrets` came with the group's note.
  bool match_secrets = false;

  // Refuse further tasks in the group. Not for anonymous groups.
  bool seal = false;

  // These count only if the call creates the group. `keep` is for named groups (7 days, or no
  // limit if embedded). The note, of up to 64 KiB, comes back in GetGroup.
  std::optional<bool> durable;
  std::optional<absl::Duration> keep;
  std::string note;

  // Leave an output that is a blob as a reference, for Client::blobs(). T must be Packet. The blob
  // is kept for some minutes, or with `lease_blobs` instead for as long as the Result lives.
  bool leave_blobs = false;
  bool lease_blobs = false;

  // Bounds all waiting that the call itself does.
  absl::Time deadline = absl::InfiniteFuture();
};

enum class Order : uint8_t { kIndex, kCompletion };

// For a streaming Map.
struct MapOptions {
  // Anonymous: a new group, which is cancelled and released with the stream. Any other stays.
  GroupRef group = GroupRef::Anonymous();

  // kIndex is the order of the inputs, even where keys find tasks that are in another.
  Order order = Order::kIndex;

  // Push waits while this many inputs, or this much of them, have results that are not yet taken.
  size_t max_pending = 65536;
  size_t max_pending_bytes = 128 * kMiB;

  bool with_execution = false;
};

// For reading the results of a group.
struct WaitOptions {
  Order order = Order::kIndex;

  // Also wait for tasks that are accepted later, until the group is sealed.
  bool follow = false;

  // Leave out the tasks before `first_index`, or take only those in `indices` (at most 65,536).
  uint64_t first_index = 0;
  std::vector<uint64_t> indices;

  bool only_failed = false;
  bool only_finished = false;
  bool with_execution = false;

  // As in SubmitOptions.
  bool leave_blobs = false;
  bool lease_blobs = false;

  // Bounds the whole wait.
  absl::Time deadline = absl::InfiniteFuture();

  // Replaces ClientOptions::on_block.
  BlockHook on_block;
};

namespace client_internal {

// For a call with SubmitOptions or WaitOptions, whose values are of type T.
template <typename T, typename Options>
Handover HandoverOf(const Options& options) {
  if (kIsView<T>) return Handover::kView;
  if (options.lease_blobs) return Handover::kLease;
  return options.leave_blobs ? Handover::kGrace : Handover::kData;
}

}  // namespace client_internal

// For Client::GetTasks. With neither `indices` nor `keys`, it asks for the first 1,000 tasks that
// are running.
struct TaskQuery {
  // One or the other, of any length.
  std::vector<uint64_t> indices;
  std::vector<std::string> keys;

  // Fetch each task's input. With `leave_blobs`, one that is a blob stays a reference.
  bool with_input = false;
  bool leave_blobs = false;

  absl::Time deadline = absl::InfiniteFuture();
};

struct CancelOptions {
  // Leave alone every task that may have started.
  bool only_unstarted = false;

  absl::Time deadline = absl::InfiniteFuture();
};

// Corrections: each that is present replaces what the revived tasks had. Packets are of any size.
struct RetryOptions {
  std::optional<Packet> shared;

  // Of these, the fields from `retries` to `secrets` count. Secrets that it does not name stay.
  std::optional<SubmitOptions> options;

  // None, or one for each index.
  std::vector<Packet> inputs;

  // Replaces the group's note, even if no task is revived.
  std::optional<std::string> note;

  // Also revive the tasks that have succeeded. It needs indices.
  bool even_if_succeeded = false;

  absl::Time deadline = absl::InfiniteFuture();
};

}  // namespace towline

#endif  // TOWLINE_CLIENT_OPTIONS_H_
