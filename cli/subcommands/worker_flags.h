#ifndef TOWLINE_CLI_SUBCOMMANDS_WORKER_FLAGS_H_
#define TOWLINE_CLI_SUBCOMMANDS_WORKER_FLAGS_H_

#include <csignal>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "cli/connect/connection.h"
#include "cli/shell/flags.h"
#include "worker/worker.h"

namespace towline::cli {

// Less than the 30 s after which Kubernetes and Slurm follow SIGTERM with SIGKILL.
inline constexpr absl::Duration kSignalGrace = absl::Seconds(25);

// With these a supervisor drains a Python worker, or stops it at once. Neither is a shutdown's.
inline const int kDrainSignal = SIGRTMIN;
inline constexpr int kStopSignal = SIGUSR2;

inline std::string DrainingNote(absl::Duration grace) {
  return absl::StrCat("draining for up to ", absl::FormatDuration(grace),
                      "; a second signal stops at once");
}

// The flags of a subcommand that is a worker.
struct WorkerFlags {
  void Declare(Flags& flags) {
    flags.Value("--slots", "N", options.slots, "Run N tasks at once (the usable CPUs)");
    flags.Value("--name", "NAME", options.name, "Replaces any worker of this name (HOST-PID)");
    flags.Value("--label", "LABEL=VALUE", options.labels, "What tasks can --require; repeatable");
    flags.Value("--resource", "NAME=N", options.resources, "Units for tasks to hold; repeatable");
    flags.Value("--grace", "TIME", grace,
                "How long a drain lets tasks finish (signal: 25s, else no limit)");
    flags.Value("--adoption-grace", "TIME", options.adoption_grace,
                "How long its tasks stay its own when it is cut off (10s)");
    DeclareEndpoint(flags, options.endpoint);
  }

  const WorkerOptions& Complete() {
    options.drain_grace = grace.value_or(absl::InfiniteDuration());
    return options;
  }

  absl::Duration signal_grace() const { return grace.value_or(kSignalGrace); }

  WorkerOptions options;
  std::optional<absl::Duration> grace;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_SUBCOMMANDS_WORKER_FLAGS_H_
