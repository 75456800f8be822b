// What a worker has been given.

#ifndef TOWLINE_WORKER_RUNTIME_BACKLOG_H_
#define TOWLINE_WORKER_RUNTIME_BACKLOG_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <source_location>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "common/boxed.h"
#include "towline/v1/worker.pb.h"
#include "worker/handler.h"

namespace towline::internal {

struct RegisteredHandler {
  Handler function;
  HandlerOptions options;
  std::source_location site;
};

using Registry = absl::flat_hash_map<std::string, RegisteredHandler>;

// A v1::Claim at a third of the size. One is kept for every outcome.
struct Claim {
  void AddTo(v1::Hello& hello) const;

  uint64_t attempt_id = 0;
  uint64_t group_id = 0;
  uint64_t index = 0;
  uint32_t generation = 0;
  uint32_t earlier_attempts = 0;
};

// A batch, in the message that brought it. Its tasks have places from 0, the packed ones first.
struct Delivery {
  // The sizes of the batch's pack must add up.
  Delivery(std::shared_ptr<const Boxed<v1::WorkResponse>> message, v1::Batch& batch);

  int size() const { return packed_size() + batch.tasks_size(); }
  int packed_size() const { return static_cast<int>(packed_ends.size()); }

  Claim ClaimAt(int place) const;

  // Whether its tasks and those of `other` differ only in their inputs, and hold no resources.
  bool IsLike(const Delivery& other) const;

  // Returns the task's input, which whoever has the task may change: in the batch, or else copied
  // into `spare`.
  Packet& InputAt(int place, Packet& spare) const;

  const std::shared_ptr<const Boxed<v1::WorkResponse>> message;
  v1::Batch& batch;
  std::vector<uint32_t> packed_ends;           // Where each packed input ends.
  const RegisteredHandler* handler = nullptr;  // Null if the worker has none of that name.
  std::shared_ptr<const Packet> shared;        // Null if the tasks have none.
  absl::Duration timeout = absl::InfiniteDuration();
};

// One task of a delivery.
struct Task {
  Claim claim() const { return delivery->ClaimAt(place); }

  std::shared_ptr<const Delivery> delivery;
  int place = 0;
};

// The attempts that have not started, in the order in which they will. Not thread-safe.
class Backlog {
 public:
  bool empty() const { return entries_.empty(); }
  size_t size() const { return size_; }

  void Add(std::shared_ptr<const Delivery> delivery);

  // Needs !empty().
  Task Take();

  // Undoes a Take.
  void PutBack(Task task);

  // Removes the attempts whose ids are `unwanted`, and appends these ids to `removed`.
  void Remove(absl::FunctionRef<bool(uint64_t)> unwanted, std::vector<uint64_t>& removed);

  // Remove for every attempt that could run elsewhere.
  void RemoveUnpinned(std::vector<uint64_t>& removed);

  // Remove for the last `count` of those.
  void RemoveLast(size_t count, std::vector<uint64_t>& removed);

  void AddClaims(v1::Hello& hello) const;

 private:
  // The tasks in [next, end) of a batch. Never empty.
  struct Entry {
    std::shared_ptr<const Delivery> delivery;
    int next;
    int end;
  };

  std::deque<Entry> entries_;
  size_t size_ = 0;
};

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_RUNTIME_BACKLOG_H_
