// Join policies: which packets of a module's inputs make a pass.

#ifndef TOWLINE_CLIENT_PIPELINE_JOIN_H_
#define TOWLINE_CLIENT_PIPELINE_JOIN_H_

#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/queue/item.h"

namespace towline::pipeline {

// What a policy sees: the first item of each of a module's inputs.
class Fronts {
 public:
  virtual ~Fronts() = default;

  virtual size_t size() const = 0;
  virtual const std::string& name(size_t input) const = 0;

  // Null if nothing has come. It always has a packet, and is valid until Take or Drop.
  virtual const Item* front(size_t input) const = 0;

  // Whether the input has no front, and its queue is closed.
  virtual bool ended(size_t input) const = 0;

  // These need a front. Take adds it to the pass, at most once for each input. Drop discards and
  // counts it.
  virtual void Take(size_t input) = 0;
  virtual void Drop(size_t input) = 0;
};

// A policy keeps no state, so that a module's successor, given the same items, makes the same
// passes. It is asked only while some input has a front.
class JoinPolicy {
 public:
  virtual ~JoinPolicy() = default;

  // Whether a pass can be made. It may drop, but not take. It must drop or say yes when every input
  // has a front or has ended.
  virtual bool Ready(Fronts& fronts) const = 0;

  // Takes at least one item. With an error, the pass fails without calling the step.
  virtual absl::Status Take(Fronts& fronts) const = 0;
};

// At most one packet from each input, as soon as any has one.
std::shared_ptr<const JoinPolicy> JoinAny();

// One packet from each input. Those left over when an input has ended make failed passes.
std::shared_ptr<const JoinPolicy> JoinZip();

// A pass for each packet of the first input, the lead. Of every other input, older packets are
// dropped, an equal one is taken, and a newer one stays, which leaves that input out of the pass.
// Times are equal if they differ by no more than `tolerance`. It waits for each input to catch up
// or end, so the passes do not depend on timing. A packet without a timestamp makes a failed pass.
std::shared_ptr<const JoinPolicy> JoinByTimestamp(absl::Duration tolerance = absl::ZeroDuration());

}  // namespace towline::pipeline

#endif  // TOWLINE_CLIENT_PIPELINE_JOIN_H_
