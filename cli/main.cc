#include <csignal>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cli/init.h"
#include "cli/shell/flags.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "cli/subcommands/completion.h"
#include "common/net/grpc_log.h"
#include "common/program.h"
#include "common/status.h"

namespace towline::cli {
namespace {

constexpr char kVersion[] = "0.1.0";

std::vector<std::unique_ptr<Subcommand>> MakeAll();

// In the order of `towline --help`.
constexpr std::unique_ptr<Subcommand> (*kSubcommands[])() = {
    // clang-format off
    MapSubcommand,
    SubmitSubcommand,
    WaitSubcommand,
    StatusSubcommand,
    LogsSubcommand,
    TraceSubcommand,
    CancelSubcommand,
    RetrySubcommand,
    ReleaseSubcommand,
    EmitSubcommand,
    ListenSubcommand,
    QueueSubcommand,
    PipelineSubcommand,
    RunSubcommand,
    ServeSubcommand, CredentialsSubcommand,
    WorkerSubcommand,
    WorkersSubcommand,
    DrainSubcommand,
    ProbeSubcommand,
    HostSubcommand,
    SuperviseSubcommand,
    BackupSubcommand,
    MigrateSubcommand,
    BenchSubcommand,
    [] { return CompletionSubcommand(MakeAll); },
    // clang-format on
};

std::vector<std::unique_ptr<Subcommand>> MakeAll() {
  std::vector<std::unique_ptr<Subcommand>> all;
  for (const auto make : kSubcommands) all.push_back(make());
  return all;
}

absl::Status NoSuchSubcommand(const std::string& word) {
  std::vector<std::string> names = {"--help", "--version"};
  for (const auto make : kSubcommands) names.emplace_back(make()->help().name);
  std::string hint = DidYouMean(word, names);
  if (hint.empty() && word.starts_with('-')) hint = "; flags come after the subcommand";
  return absl::InvalidArgumentError(
      absl::StrCat("there is no subcommand `", word, "`", hint, " (see `towline --help`)"));
}

std::string Overview() {
  std::string text =
      "Towline runs functions and commands on many machines, and does not lose them.\n\n"
      "Usage: towline SUBCOMMAND [FLAGS] ...\n\n";
  for (const auto make : kSubcommands) {
    const Help help = make()->help();
    absl::StrAppendFormat(&text, "  %-11s %s\n", help.name, help.summary);
  }
  return text +
         "\nExample:\n"
         "  find . -name '*.log' | towline map -j 8 -- sha256sum {}\n\n"
         "`towline SUBCOMMAND --help` lists its flags. `towline --version` prints the version.\n";
}

absl::StatusOr<int> Show(const std::string& text) {
  TOWLINE_RETURN_IF_ERROR(Print(text));
  return kExitOk;
}

absl::StatusOr<int> Dispatch(std::vector<std::string> words) {
  if (words.empty()) {
    WriteStderr(Overview());
    return kExitUsage;
  }
  if (words[0] == "--version") return Show(absl::StrCat("towline ", kVersion, "\n"));
  if (words[0] == "--help" || words[0] == "-h" || words[0] == "help") {
    if (words.size() == 1) return Show(Overview());
    words = {words[1], "--help"};
  }
  for (const auto make : kSubcommands) {
    const std::unique_ptr<Subcommand> subcommand = make();
    if (words[0] == subcommand->help().name) {
      return ParseAndRun(*subcommand, {words.begin() + 1, words.end()});
    }
  }
  return NoSuchSubcommand(words[0]);
}

// `main` would be too late: a static constructor of gRPC opens a descriptor.
void BeforeLibraries() {
  ReserveStandardStreams();
  ForkIfProcessOne();
}
[[gnu::used, gnu::section(".preinit_array")]] void (*const kBeforeLibraries)() = BeforeLibraries;

int Main(std::vector<std::string> words) {
  SurviveFailedWrites();
  const absl::StatusOr<int> exit_status = Dispatch(std::move(words));
  if (exit_status.ok()) return *exit_status;
  if (IsClosedPipe(exit_status.status())) return kExitSignal + SIGPIPE;
  if (CaughtSignal() != 0) return kExitSignal + CaughtSignal();
  Note(exit_status.status().message());
  return absl::IsInvalidArgument(exit_status.status()) ? kExitUsage : kExitRefused;
}

}  // namespace

absl::StatusOr<int> ParseAndRun(Subcommand& subcommand, std::vector<std::string> arguments,
                                const std::string& parent) {
  const Help help = subcommand.help();
  const std::string name = absl::StrCat(parent, parent.empty() ? "" : " ", help.name);
  Flags flags;
  subcommand.Declare(flags);
  const absl::StatusOr<std::optional<std::string>> flag_list = flags.Parse(std::move(arguments));
  if (!flag_list.ok()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s (see `towline %s --help`)", flag_list.status().message(), name));
  }
  if (!flag_list->has_value()) return subcommand.Run();
  return Show(absl::StrFormat("%s\n\nUsage: towline %s [FLAGS] %s\n\n%s\n%s", help.summary, name,
                              help.arguments, **flag_list, help.details));
}

}  // namespace towline::cli

int main(int argc, char** argv) {
  towline::InitProgram(argv[0]);
  towline::LimitHandshakeLogs(/*of_server=*/false);
  return towline::cli::Main({argv + 1, argv + argc});
}
