#ifndef TOWLINE_SERVER_CORE_TASKS_READER_H_
#define TOWLINE_SERVER_CORE_TASKS_READER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/base/context.h"
#include "server/core/base/open_call.h"
#include "server/core/tasks/group.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

void Describe(ResultHandle result, v1::Execution& execution);

inline bool HasResults(const v1::WaitAllResponse& response) {
  return !response.results().empty() || response.has_packed_results();
}

// One WaitAll: a cursor over a group's published results. It buffers nothing, so a slow client
// costs no memory.
class Reader {
 public:
  using Stop = OpenCall::Stop;

  // `request` must be valid.
  static absl::StatusOr<Reader> Open(const Group& group, const v1::WaitAllRequest& request);

  GroupId group_id() const { return group_id_; }

  // Whether the group may be read at all: what the reader could tell of it is durable.
  bool CanRead(const Journal& journal, const Group& group) const;

  // Adds results for `peer` and a cursor to `response`, and their size to `message_bytes`, which it
  // keeps within the limit of a message. Needs CanRead.
  absl::StatusOr<Stop> Read(Context& context, PeerId peer, Group& group,
                            v1::WaitAllResponse& response, size_t& message_bytes);

  // Notes that the client has consumed the results up to `position`.
  void Acknowledge(uint64_t position);

  // Visits the tasks that the client has acknowledged since the last call.
  void TakeConsumed(Group& group, absl::FunctionRef<void(const TaskHandle&)> visit);

 private:
  Reader() = default;

  uint64_t EndIndex(const Group& group) const { return follow_ ? group.size : end_index_; }
  uint64_t IndexAt(uint64_t place) const { return indices_.empty() ? place : indices_[place]; }
  uint64_t EndPlace(const Group& group) const;
  bool Wants(ResultHandle result) const;
  TaskHandle SelectedTask(Group& group, ResultHandle result) const;
  bool AllDone(Group& group);
  void SkipOtherTasks(Group& group);

  // These say why the cursor cannot move, or else set `result`, unless the cursor is to skip one.
  absl::StatusOr<std::optional<Stop>> NextByIndex(Group& group, ResultHandle& result);
  std::optional<Stop> NextByCompletion(Group& group, ResultHandle& result);

  bool Pack(Group& group, ResultHandle result, const Page& page, v1::WaitAllResponse& response,
            size_t& message_bytes);

  GroupId group_id_ = 0;
  Commit opening_commit_ = 0;
  bool by_completion_ = false;
  bool follow_ = false;
  bool only_failed_ = false;
  bool only_finished_ = false;
  bool with_execution_ = false;
  bool packs_ = false;
  bool typed_packs_ = false;

  // The tasks asked for: `indices_`, or else a range. A place is an offset in the former, or an
  // index in the latter.
  std::vector<uint64_t> indices_;
  absl::flat_hash_set<uint64_t> index_set_;
  uint64_t first_place_ = 0;
  uint64_t end_index_ = 0;

  // A place, or by completion a position in the group's log.
  uint64_t position_ = 0;

  // By completion: all tasks before this place are done, unless there was a Retry since.
  uint64_t frontier_ = 0;
  uint64_t retry_calls_ = 0;
  std::optional<uint64_t> end_position_;

  // By completion, with `indices_`: where their results before `looked_up_until_` are, last first.
  std::vector<uint64_t> looked_up_;
  uint64_t looked_up_until_ = 0;

  uint64_t acknowledged_ = 0;
  uint64_t consumed_ = 0;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_READER_H_
