#ifndef TOWLINE_CLI_SUBCOMMANDS_QUEUE_FLAGS_H_
#define TOWLINE_CLI_SUBCOMMANDS_QUEUE_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "cli/shell/flags.h"
#include "client/queue/remote.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/time.h"

namespace towline::cli {

// The options of a new queue.
class NewQueueFlags {
 public:
  void Declare(Flags& flags) {
    flags.Value("--max-items", "N", items_, "A new queue is full at N items (65536)");
    flags.Value("--max-mib", "N", mib_, "It is also full at N MiB (64)");
    flags.Switch("--drop-oldest", drop_oldest_, "It drops its oldest items when it is full");
    flags.Value("--writers", "N", writers_, "It closes when N writers have finished");
    flags.Value("--max-losses", "N", losses_, "An item is dead once N consumers died with it (5)");
    flags.Value("--dead-letter-queue", "Q", dead_letter_queue_, "Where dead items go (NAME.dead)");
    flags.Value("--keep", "TIME", keep_, "Delete it, items and all, when unused for this long");
    flags.Switch("--no-durable", durable_, "Keep it in memory only", false);
  }

  // Creates the queue, or checks that it is as the flags say.
  absl::Status Open(Client& client, const std::string& name) const {
    if (items_ == 0U || mib_ == 0U || losses_ == 0U) {
      return absl::InvalidArgumentError("--max-items, --max-mib and --max-losses must be above 0");
    }
    QueueOptions options = {.drop_oldest = drop_oldest_,
                            .writers = writers_.value_or(0),
                            .dead_letter_queue = dead_letter_queue_,
                            .durable = durable_,
                            .keep = keep_};
    if (items_.has_value()) options.max_items = *items_;
    if (mib_.has_value()) options.max_bytes = uint64_t{*mib_} * kMiB;
    if (losses_.has_value()) options.max_losses = *losses_;
    TOWLINE_ASSIGN_OR_RETURN(const Queue queue, OpenQueue(client, name, options));
    TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, queue.Info());
    const v1::QueueOptions& has = info.options();
    if ((items_ && has.max_items() != options.max_items) ||
        (mib_ && has.max_bytes() != options.max_bytes) || (drop_oldest_ && !has.drop_oldest()) ||
        (writers_ && has.writers() != *writers_) || (losses_ && has.max_losses() != *losses_) ||
        (!dead_letter_queue_.empty() && has.dead_letter_queue() != dead_letter_queue_) ||
        (keep_ && FromProto(has.keep()) != *keep_) || (!durable_ && has.durable())) {
      return absl::AlreadyExistsError(absl::StrCat(
          "the queue `", name, "` exists with other options; delete it, or leave them out"));
    }
    return absl::OkStatus();
  }

 private:
  std::optional<uint64_t> items_;
  std::optional<uint32_t> mib_;
  bool drop_oldest_ = false;
  std::optional<uint32_t> writers_;
  std::optional<uint32_t> losses_;
  std::string dead_letter_queue_;
  std::optional<absl::Duration> keep_;
  bool durable_ = true;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_SUBCOMMANDS_QUEUE_FLAGS_H_
