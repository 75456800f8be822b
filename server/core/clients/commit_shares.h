#ifndef TOWLINE_SERVER_CORE_CLIENTS_COMMIT_SHARES_H_
#define TOWLINE_SERVER_CORE_CLIENTS_COMMIT_SHARES_H_

#include <cstddef>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "common/limits.h"
#include "server/core/effects.h"

namespace towline::core {

// Keeps one session from making a commit so large that the others wait long for theirs. Events and
// items count only by whole pages.
class CommitShares {
 public:
  // A session's call has put `bytes` into the transaction that is gathering.
  void OnPut(PeerId session, size_t bytes, absl::Time now) {
    bytes_[session] += bytes;
    if (std::exchange(last_writer_, session) != session) contested_until_ = now + kMemory;
  }

  void OnCut() { bytes_.clear(); }

  bool IsUsedUp(PeerId session, absl::Time now) const {
    const auto found = bytes_.find(session);
    return found != bytes_.end() &&
           found->second >= (now < contested_until_ ? kShareBytes : kLoneShareBytes);
  }

 private:
  // About a millisecond of a fast disk. A session that is the only writer gets a more efficient
  // one.
  static constexpr size_t kShareBytes = 64 * kKiB;
  static constexpr size_t kLoneShareBytes = 512 * kKiB;
  static constexpr absl::Duration kMemory = absl::Milliseconds(100);

  absl::flat_hash_map<PeerId, size_t> bytes_;
  PeerId last_writer_ = 0;
  absl::Time contested_until_ = absl::InfinitePast();
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_CLIENTS_COMMIT_SHARES_H_
