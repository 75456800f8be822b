#ifndef TOWLINE_CLIENT_MIDDLEWARE_CONTEXT_H_
#define TOWLINE_CLIENT_MIDDLEWARE_CONTEXT_H_

#include <atomic>
#include <concepts>
#include <cstdint>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/codec.h"
#include "common/status.h"
#include "towline/v1/middleware.pb.h"

namespace towline::middleware {

// What the middlewares of a step share: named values, each of any type with a Codec. Thread-safe,
// and every call is atomic.
class Context {
 public:
  Context() = default;
  explicit Context(v1::ChainContext message);

  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  // The step's number, from 0.
  int64_t total_step() const { return total_step_.load(std::memory_order_relaxed); }

  // NOT_FOUND if there is no such field, and INVALID_ARGUMENT if it does not hold a T.
  template <typename T>
  absl::StatusOr<T> Get(absl::string_view name) const {
    const std::scoped_lock lock(mutex_);
    return Read<T>(name, Find(name));
  }

  template <Encodable T>
  void Set(absl::string_view name, T&& value) {
    const std::scoped_lock lock(mutex_);
    ToPacket(std::forward<T>(value), Overwrite(name));
  }

  // Reads, changes and writes a field, with nobody in between. A missing field begins as T().
  // `change` must not use the context. Fails, and changes nothing, if the field does not hold a T.
  template <typename T, std::invocable<T&> Change>
  absl::Status Update(absl::string_view name, Change change) {
    const std::scoped_lock lock(mutex_);
    Packet* const packet = Find(name);
    TOWLINE_ASSIGN_OR_RETURN(T value, packet == nullptr ? T() : Read<T>(name, packet));
    change(value);
    ToPacket(std::move(value), Overwrite(name));
    return absl::OkStatus();
  }

  bool Has(absl::string_view name) const;

  // A field that has a default, and is not kept, is back in the next step.
  void Erase(absl::string_view name);

  // From now on the field carries over from step to step. It need not exist yet.
  void Keep(absl::string_view name);

  v1::ChainContext ToProto() const;

  // What Apply needs to turn `before` into this context.
  v1::ContextChanges ChangesSince(const v1::ChainContext& before) const;
  void Apply(v1::ContextChanges changes);

  // Fails the step, as an error from a middleware does. The first error stays, and OK does nothing.
  void Fail(const absl::Status& error);
  bool failed() const { return failed_.load(std::memory_order_acquire); }
  absl::Status failure() const;

  // Fires when the step fails or the chain stops. A middleware that takes long should heed it.
  std::stop_token stop_token() const;

 private:
  friend class Chain;

  // Its packets stay from step to step, so that writing a small value allocates nothing.
  struct Field {
    enum class State : uint8_t { kDefault, kWritten, kErased };

    State state = State::kDefault;
    bool kept = false;
    Packet written;
    std::optional<Packet> initial;

    // Null if it has no value.
    Packet* value();
  };

  // Returns to step 0, with the fields of `defaults` as the defaults.
  void Reset(v1::ChainContext defaults);
  void Renew();
  void ClearFailure();

  // These need `mutex_`. The packet from Overwrite is empty, and is the field's value from then on.
  Packet* Find(absl::string_view name) const;
  Packet& Overwrite(absl::string_view name);

  template <typename T>
  static absl::StatusOr<T> Read(absl::string_view name, Packet* packet) {
    if (packet == nullptr) return Missing(name);
    absl::StatusOr<T> value = [packet] {
      if constexpr (std::is_arithmetic_v<T>) {
        return Codec<T>::Read(*packet);  // It takes nothing from the packet, so no copy is needed.
      } else {
        return FromPacket<T>(std::as_const(*packet));
      }
    }();
    if (!value.ok()) return Unreadable(name, value.status());
    return value;
  }

  static absl::Status Missing(absl::string_view name);
  static absl::Status Unreadable(absl::string_view name, const absl::Status& cause);

  std::atomic<int64_t> total_step_ = 0;
  std::atomic<bool> failed_ = false;

  mutable std::mutex mutex_;  // Guards all below.
  mutable absl::flat_hash_map<std::string, Field> fields_;
  absl::Status failure_;
  std::stop_source stop_;
};

}  // namespace towline::middleware

#endif  // TOWLINE_CLIENT_MIDDLEWARE_CONTEXT_H_
