#ifndef TOWLINE_CLI_SHELL_SUBCOMMAND_H_
#define TOWLINE_CLI_SHELL_SUBCOMMAND_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/shell/flags.h"

namespace towline::cli {

// Exit statuses. A signal that ends a subcommand gives kExitSignal plus its number.
inline constexpr int kExitOk = 0;
inline constexpr int kExitTasksFailed = 1;
inline constexpr int kExitUsage = 2;
inline constexpr int kExitRefused = 3;
inline constexpr int kExitSignal = 128;

struct Help {
  const char* name;
  const char* summary;
  const char* arguments;  // What follows "towline NAME [FLAGS]".
  const char* details;    // Whole lines, with an example.
};

// One `towline NAME`. main.cc lists them all.
class Subcommand {
 public:
  virtual ~Subcommand() = default;

  virtual Help help() const = 0;

  virtual void Declare(Flags& flags) = 0;

  // What can follow its name, as "put" does "queue". They must not outlive it.
  virtual std::vector<std::unique_ptr<Subcommand>> Actions() { return {}; }

  // Called once the flags are parsed. Returns the exit status, or an error for `main` to print:
  // INVALID_ARGUMENT becomes kExitUsage, and any other kExitRefused.
  virtual absl::StatusOr<int> Run() = 0;
};

// Runs it with these arguments, or prints its help. `parent` is the subcommand of an action.
absl::StatusOr<int> ParseAndRun(Subcommand& subcommand, std::vector<std::string> arguments,
                                const std::string& parent = "");

std::unique_ptr<Subcommand> MapSubcommand();
std::unique_ptr<Subcommand> SubmitSubcommand();
std::unique_ptr<Subcommand> WaitSubcommand();
std::unique_ptr<Subcommand> StatusSubcommand();
std::unique_ptr<Subcommand> LogsSubcommand();
std::unique_ptr<Subcommand> TraceSubcommand();
std::unique_ptr<Subcommand> CancelSubcommand();
std::unique_ptr<Subcommand> RetrySubcommand();
std::unique_ptr<Subcommand> ReleaseSubcommand();
std::unique_ptr<Subcommand> EmitSubcommand();
std::unique_ptr<Subcommand> ListenSubcommand();
std::unique_ptr<Subcommand> QueueSubcommand();
std::unique_ptr<Subcommand> PipelineSubcommand();
std::unique_ptr<Subcommand> RunSubcommand();
std::unique_ptr<Subcommand> ServeSubcommand();
std::unique_ptr<Subcommand> CredentialsSubcommand();
std::unique_ptr<Subcommand> WorkerSubcommand();
std::unique_ptr<Subcommand> WorkersSubcommand();
std::unique_ptr<Subcommand> DrainSubcommand();
std::unique_ptr<Subcommand> ProbeSubcommand();
std::unique_ptr<Subcommand> HostSubcommand();
std::unique_ptr<Subcommand> SuperviseSubcommand();
std::unique_ptr<Subcommand> BackupSubcommand();
std::unique_ptr<Subcommand> MigrateSubcommand();
std::unique_ptr<Subcommand> BenchSubcommand();

}  // namespace towline::cli

#endif  // TOWLINE_CLI_SHELL_SUBCOMMAND_H_
