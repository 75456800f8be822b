// Resuming: how `map` finds its items in a group that earlier runs have used, and corrects them.

#ifndef TOWLINE_CLI_NAMED_GROUP_H_
#define TOWLINE_CLI_NAMED_GROUP_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/items.h"
#include "cli/job.h"
#include "client/client.h"

namespace towline::cli {

// Not thread-safe. The client and the job, which is prepared, must outlive it.
class NamedGroup {
 public:
  enum class Mode : uint8_t {
    kResume,       // Another job than the group's is INVALID_ARGUMENT.
    kRetryFailed,  // The job becomes the group's, and that of its unfinished tasks.
    kFresh,        // The group is released first.
  };

  // Gets an item with its task's input and key. The input of a task that exists may be a stand-in,
  // so submit with `match_keys_only`.
  using Sink =
      absl::FunctionRef<absl::Status(CommandItem& item, Input input, const std::string& key)>;

  // Finds the group, or creates it with `options`. It tells the user what becomes of changes.
  static absl::StatusOr<NamedGroup> Open(Client& client, const std::string& name, Mode mode,
                                         Job& job, const SubmitOptions& options);

  // As it was found.
  const v1::GroupInfo& info() const { return info_; }
  GroupRef ref() const { return GroupRef::Id(info_.id()); }

  // Passes the next items of the list to `sink`. With kRetryFailed it first revives those that had
  // failed when the group was opened.
  absl::Status Admit(std::vector<CommandItem>& batch, Sink sink);

  // With kRetryFailed, instead of a list: revives all that had failed.
  absl::Status ReviveAll();

  // How many failed tasks have been revived.
  uint64_t revived() const { return revived_; }

 private:
  // Tasks that are about to be retried.
  struct Revival {
    bool unfinished = false;
    std::vector<uint64_t> indices;
    std::vector<Packet> inputs;
    size_t bytes = 0;
  };

  NamedGroup(Client& client, Job& job, v1::GroupInfo info);

  absl::Status Adopt(Mode mode);
  absl::Status CorrectUnfinished(const JobSpec& old);
  absl::Status Rework(const std::vector<uint64_t>& indices, Revival& revival,
                      absl::FunctionRef<bool(const v1::TaskInfo&)> even_if_input_is_same);
  absl::StatusOr<Packet> RemakeInput(const v1::TaskInfo& task);
  absl::Status Add(Revival& revival, uint64_t index, Packet input);
  absl::Status Send(Revival& revival);

  Client& client_;
  Job& job_;
  v1::GroupInfo info_;
  ItemKeys keys_;
  uint64_t position_ = 0;
  absl::btree_set<uint64_t> failed_;
  bool same_send_ = true;
  uint64_t corrected_ = 0;
  uint64_t revived_ = 0;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_NAMED_GROUP_H_
