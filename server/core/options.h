#ifndef TOWLINE_SERVER_CORE_OPTIONS_H_
#define TOWLINE_SERVER_CORE_OPTIONS_H_

#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"
#include "common/limits.h"

namespace towline::core {

struct Options {
  // Limits, past which a call gets RESOURCE_EXHAUSTED. A task counts until it is released, or until
  // its anonymous group has forgotten it.
  uint64_t max_tasks = 50'000'000;
  uint64_t max_groups = 1'000'000;
  uint64_t max_topics = 100'000;
  uint64_t max_queues = 100'000;
  uint64_t max_teams = 10'000;

  // Pairs of a topic and a publisher that is remembered (and as many of a queue and a producer),
  // and pairs of a topic and a subscription.
  uint64_t max_publishers = 1'000'000;
  uint64_t max_watches = 4'000'000;

  // How long a finished named group, or an empty queue, is kept where its options do not say.
  absl::Duration default_keep = absl::Hours(7 * 24);

  // How many names of expired groups are remembered. Past that, the oldest is forgotten.
  size_t max_expired_names = 100'000;

  // How much memory inputs, results, events and items may take. The rest is read from the store
  // when needed.
  size_t cache_bytes = 256 * kMiB;

  // How long a blob is kept though no task, event or item names it.
  absl::Duration blob_grace = absl::Minutes(5);

  // Whether the store dies with its one client. See BlobStore.spares.
  bool scratch = false;

  // Whether a client of the store's last coordinator can be alive, and about to name a blob.
  bool had_clients = true;

  // Whether a worker of that coordinator can be alive, and about to come back.
  bool had_workers = true;

  // A worker with this many parked attempts is given no more like them, only deeper or other ones.
  size_t max_parked = 256;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_OPTIONS_H_
