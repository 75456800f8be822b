#ifndef TOWLINE_CLIENT_FUTURE_H_
#define TOWLINE_CLIENT_FUTURE_H_

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/codec.h"
#include "client/result.h"
#include "towline/v1/task.pb.h"

namespace towline {

class AnyFuture;

namespace client_internal {

class Promises;

// Withdraws the future's task if it is unsent, and otherwise cancels it, without waiting.
void Abandon(const AnyFuture& future);

}  // namespace client_internal

// A submitted task, whatever the type of its value. Cheap to copy and thread-safe. It can outlive
// its client, and dropping it cancels nothing. Tasks that travelled in one batch share their
// memory, which is freed with the last of their futures.
class AnyFuture {
 public:
  AnyFuture(std::shared_ptr<client_internal::Promises> promises, size_t slot)
      : promises_(std::move(promises)), slot_(slot) {}

  // Waits until the coordinator has accepted the task, which is durable then if its group is.
  // Returns the task's name, or why it was refused.
  absl::StatusOr<v1::TaskRef> Accepted(absl::Time deadline = absl::InfiniteFuture()) const;

  // Whether Wait would return at once.
  bool ready() const;

 protected:
  // Waits for the task's result, which all copies of this future share.
  absl::StatusOr<client_internal::RawResult> Await(absl::Time deadline) const;

 private:
  friend class Client;
  friend class Dependency;
  friend void client_internal::Abandon(const AnyFuture& future);

  std::shared_ptr<client_internal::Promises> promises_;
  size_t slot_;
};

template <typename T = Packet>
class Future : public AnyFuture {
 public:
  explicit Future(AnyFuture future) : AnyFuture(std::move(future)) {}

  // Waits for the task's result. After DEADLINE_EXCEEDED the task goes on, and so can the wait.
  Result<T> Wait(absl::Time deadline = absl::InfiniteFuture()) const {
    const absl::StatusOr<client_internal::RawResult> raw = Await(deadline);
    if (!raw.ok()) return Result<T>(raw.status());
    v1::Result copy = *raw->message;
    return Result<T>(client_internal::RawResult{&copy, raw->group_id, raw->index});
  }
};

// A task that another must wait for: a future, or the name of any task in the namespace.
class Dependency {
 public:
  // NOLINTBEGIN(google-explicit-constructor): `.dependencies = {a, b}`.
  Dependency(const AnyFuture& future) : promises_(future.promises_), slot_(future.slot_) {}
  Dependency(v1::TaskRef task) : task_(std::move(task)) {}
  // NOLINTEND(google-explicit-constructor)

  // Waits until the task is accepted. INVALID_ARGUMENT for a future of an anonymous group, whose
  // result the coordinator forgets once the client has it.
  absl::StatusOr<v1::TaskRef> Resolve(absl::Time deadline) const;

 private:
  std::shared_ptr<client_internal::Promises> promises_;
  size_t slot_ = 0;
  v1::TaskRef task_;
};

}  // namespace towline

#endif  // TOWLINE_CLIENT_FUTURE_H_
