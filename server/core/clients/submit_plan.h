#ifndef TOWLINE_SERVER_CORE_CLIENTS_SUBMIT_PLAN_H_
#define TOWLINE_SERVER_CORE_CLIENTS_SUBMIT_PLAN_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/numeric/int128.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "server/core/base/submit_inputs.h"
#include "server/core/tasks/corrections.h"
#include "server/core/tasks/group.h"
#include "server/core/tasks/secret_table.h"

namespace towline::core {

// What a Submit comes to, worked out before anything changes.
struct SubmitPlan {
  explicit SubmitPlan(const v1::SubmitRequest& request);

  // These sort the inputs into known and new ones, and fill in the response. `group` is null if it
  // is yet to be made. Its next task has the index `size`.
  absl::Status MatchIndices(Group* group, uint64_t size, v1::SubmitResponse& response);
  absl::Status MatchKeys(Group* group, uint64_t size, v1::SubmitResponse& response);

  // Follows MatchKeys.
  absl::Status ResolveEdgeKeys(const Group* group);
  absl::Status FindRevived(Group& group, const v1::SubmitResponse& response);

  // Whether a task was submitted with the content of this input.
  bool IsSame(const TaskHandle& task, int input) const {
    // No hash of secrets is kept, since it would let a weak one be guessed.
    const Secrets& had = task.chunk->spec->options.secrets();
    const Secrets& given = request.options().secrets();
    return task->fingerprint == fingerprints[input] && SameSecrets(had, given);
  }

  // The end of the new inputs, from `first` on, that can share a chunk.
  using Cursor = std::vector<int>::const_iterator;
  Cursor EndOfAlike(Cursor first, ptrdiff_t most = PTRDIFF_MAX) const {
    if (pins.size() > 1) return first + 1;
    const auto end = first + std::min(most, new_inputs.end() - first);
    if (edges.empty()) return end;
    return std::find_if(first, end, [&](int i) { return edges[i] != edges[*first]; });
  }

  const v1::SubmitRequest& request;
  const SubmitInputs inputs;
  uint64_t shared_hash;
  uint64_t content_hash;
  std::vector<uint32_t> fingerprints;             // One for each input.
  std::vector<absl::uint128> keys;                // Likewise, or none.
  std::vector<absl::Span<const uint64_t>> edges;  // Likewise.
  std::vector<uint64_t> edge_indices;             // What those point into.
  std::vector<absl::uint128> edge_keys;           // One for each of these, or none.
  std::vector<int> new_inputs;
  absl::flat_hash_map<absl::uint128, uint64_t> index_of_new_key;
  std::vector<Corrections::Target> revived;
  std::vector<v1::WorkerRef> pins;  // SubmitRequest.workers, each with its incarnation.
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_CLIENTS_SUBMIT_PLAN_H_
