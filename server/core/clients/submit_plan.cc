#include "server/core/clients/submit_plan.h"

#include <numeric>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "server/core/base/hash.h"

namespace towline::core {
namespace {

absl::Status Conflict(const Group* group, absl::string_view what) {
  return absl::AlreadyExistsError(
      absl::StrCat(group == nullptr ? "the request" : group->Describe(), " already has ", what,
                   " with another handler, input, shared packet or secret"));
}

std::string DescribeKey(absl::string_view key) {
  constexpr size_t kShownKeyBytes = 80;
  return absl::StrCat("the key `", absl::CHexEscape(key.substr(0, kShownKeyBytes)), "`");
}

}  // namespace

SubmitPlan::SubmitPlan(const v1::SubmitRequest& request)
    : request(request),
      inputs(request),
      shared_hash(request.has_shared() ? Hash(request.shared(), 1) : 0) {
  uint64_t common = Hash(request.handler(), shared_hash);
  for (const v1::TaskRef& dependency : request.dependencies()) {
    common = Hash(dependency.group_id(), Hash(dependency.index(), common));
  }
  content_hash = Hash(request.seal() ? 1 : 0, common);
  for (const std::string& key : request.edges().keys()) edge_keys.push_back(WideHash(key, 0));
  edge_indices.assign(request.edges().indices().begin(), request.edges().indices().end());
  if (!edge_keys.empty()) edge_indices.resize(edge_keys.size());
  for (const uint64_t* next = edge_indices.data();
       const uint32_t count : request.edges().counts()) {
    edges.emplace_back(std::exchange(next, next + count), count);
  }
  fingerprints.reserve(inputs.size());
  size_t edge = 0;
  for (int i = 0; i < inputs.size(); ++i) {
    uint64_t hash = inputs.Hash(i, common);
    for (const size_t end = edges.empty() ? 0 : edge + edges[i].size(); edge < end; ++edge) {
      hash =
          Hash(edge_keys.empty() ? edge_indices[edge] : absl::Uint128Low64(edge_keys[edge]), hash);
    }
    fingerprints.push_back(static_cast<uint32_t>(hash));
    if (!request.request_id().empty()) content_hash = Hash(hash, content_hash);
  }
  for (const std::string& key : request.keys()) {
    keys.push_back(WideHash(key, 0));
    content_hash = Hash(absl::Uint128Low64(keys.back()), content_hash);
  }
}

absl::Status SubmitPlan::MatchIndices(Group* group, uint64_t size, v1::SubmitResponse& response) {
  const uint64_t first = request.has_first_index() ? request.first_index() : size;
  if (first > size) {
    return absl::OutOfRangeError(
        absl::StrCat("`first_index` is ", first, ", but the group has only ", size, " tasks"));
  }
  int known = 0;
  for (; known < inputs.size() && first + known < size; ++known) {
    const TaskHandle task = group->Find(first + known);
    if (task && !IsSame(task, known)) {
      return Conflict(group, absl::StrCat("a task ", task.index));
    }
  }
  new_inputs.resize(inputs.size() - known);
  std::iota(new_inputs.begin(), new_inputs.end(), known);
  response.set_first_index(first);
  return absl::OkStatus();
}

absl::Status SubmitPlan::MatchKeys(Group* group, uint64_t size, v1::SubmitResponse& response) {
  for (int i = 0; i < inputs.size(); ++i) {
    uint64_t index = 0;
    bool same = false;
    if (group != nullptr && group->index_of_key.contains(keys[i])) {
      index = group->index_of_key.at(keys[i]);
      same = request.match_keys_only() || IsSame(group->Find(index), i);
    } else {
      const auto [entry, is_new] = index_of_new_key.emplace(keys[i], size + new_inputs.size());
      if (is_new) new_inputs.push_back(i);
      index = entry->second;
      same = fingerprints[new_inputs[index - size]] == fingerprints[i];
    }
    if (!same && !request.match_keys_only()) {
      return Conflict(index < size ? group : nullptr, DescribeKey(request.keys(i)));
    }
    response.add_indices(index);
  }
  TOWLINE_RETURN_IF_ERROR(ResolveEdgeKeys(group));
  return group == nullptr ? absl::OkStatus() : FindRevived(*group, response);
}

// Only for the new tasks, since the others keep their dependencies.
absl::Status SubmitPlan::ResolveEdgeKeys(const Group* group) {
  if (edge_keys.empty()) return absl::OkStatus();
  for (const int i : new_inputs) {
    const size_t first = edges[i].data() - edge_indices.data();
    for (size_t edge = first; edge < first + edges[i].size(); ++edge) {
      const auto& known = group == nullptr || index_of_new_key.contains(edge_keys[edge])
                              ? index_of_new_key
                              : group->index_of_key;
      const auto found = known.find(edge_keys[edge]);
      if (found == known.end()) {
        return absl::NotFoundError(
            absl::StrCat("`edges` has ", DescribeKey(request.edges().keys(static_cast<int>(edge))),
                         ", which is that of no task of the group"));
      }
      edge_indices[edge] = found->second;
    }
  }
  return absl::OkStatus();
}

absl::Status SubmitPlan::FindRevived(Group& group, const v1::SubmitResponse& response) {
  if (request.retry_before() == 0 || group.ended.failed() + group.ended.cancelled() == 0) {
    return absl::OkStatus();
  }
  absl::flat_hash_set<uint64_t> seen;
  for (int i = 0; i < inputs.size(); ++i) {
    const TaskHandle task = group.Find(response.indices(i));
    if (!task || task->state != Task::State::kDone || task->position >= request.retry_before() ||
        task.succeeded() || !seen.insert(task.index).second) {
      continue;
    }
    if (task.chunk->spec->handler != request.handler()) {
      return Conflict(&group, DescribeKey(request.keys(i)));
    }
    revived.push_back({task, i});
  }
  return absl::OkStatus();
}

}  // namespace towline::core
