// The logic of a module: a function from inputs to an optional output.

#ifndef TOWLINE_CLIENT_PIPELINE_STEP_H_
#define TOWLINE_CLIENT_PIPELINE_STEP_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "client/codec.h"
#include "client/queue/item.h"

namespace towline::pipeline {

namespace internal {
class ModuleRun;
class Intake;
class Promise;
struct Pass;
}  // namespace internal

// The packets of one pass: one or none from each input queue. Cheap to copy. It must not outlive
// its module, but its packets can.
class Inputs {
 public:
  // How many inputs the module has, and the name of one.
  size_t size() const { return packets_.size(); }
  const std::string& name(size_t index) const { return (*names_)[index]; }

  // The handle is empty if this pass has nothing from that input, or there is no such input.
  const SharedPacket& operator[](size_t index) const;
  const SharedPacket& operator[](absl::string_view name) const;

 private:
  friend class internal::Intake;
  friend struct internal::Pass;

  const std::vector<std::string>* names_ = nullptr;
  absl::InlinedVector<SharedPacket, 2> packets_;
};

// What a pass gives. A step returns a value that has a codec, a packet, an error, Skip() or End().
class Output {
 public:
  enum class Kind : uint8_t { kPacket, kSkipped, kFailed, kEnd };

  // NOLINTBEGIN(google-explicit-constructor,bugprone-forwarding-reference-overload)

  // Unless the value is a Packet with a timestamp, it gets that of the first input with one.
  template <Encodable T>
  Output(T&& value) : kind_(Kind::kPacket), fresh_(SharedPacket::Encode(std::forward<T>(value))) {}

  // Passes a packet on as it is. An empty handle is the same as Skip().
  Output(SharedPacket packet)
      : kind_(packet ? Kind::kPacket : Kind::kSkipped), packet_(std::move(packet)) {}

  // Fails the pass. OK is the same as Skip().
  Output(absl::Status status)
      : kind_(status.ok() ? Kind::kSkipped : Kind::kFailed), status_(std::move(status)) {}

  // NOLINTEND(google-explicit-constructor,bugprone-forwarding-reference-overload)

  // No output for these inputs, and nothing is wrong.
  static Output Skip() { return Output(Kind::kSkipped); }

  // No output, and the module shuts down: the step is still called for what is queued. This is how
  // a module without inputs ends.
  static Output End() { return Output(Kind::kEnd); }

  Kind kind() const { return kind_; }

 private:
  friend class internal::ModuleRun;

  explicit Output(Kind kind) : kind_(kind) {}

  Kind kind_;
  std::shared_ptr<Packet> fresh_;
  SharedPacket packet_;
  absl::Status status_;
};

// Ends the pass of an AsyncStep. Cheap to copy, thread-safe, and it can outlive its module. Only
// the first call counts. If the last copy is destroyed without one, the pass fails.
class Completion {
 public:
  explicit Completion(std::shared_ptr<internal::Promise> promise) : promise_(std::move(promise)) {}

  // Does not block, and runs none of the module's callbacks.
  void operator()(Output output) const;

 private:
  std::shared_ptr<internal::Promise> promise_;
};

// One pass, on the thread that spins the module. An exception fails the pass, and only that.
using Step = std::function<Output(const Inputs& inputs)>;

// Begins a pass that ends later, as when another thread or machine does the work. It is called on
// the thread that spins the module, and should not block. See ModuleOptions::max_in_flight.
using AsyncStep = std::function<void(const Inputs& inputs, Completion done)>;

}  // namespace towline::pipeline

#endif  // TOWLINE_CLIENT_PIPELINE_STEP_H_
