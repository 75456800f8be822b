// `towline pipeline run`, `graph` and `release`.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "cli/connect/connection.h"
#include "cli/input/items.h"
#include "cli/output/printer.h"
#include "cli/pipeline/graph.h"
#include "cli/pipeline/run.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "cli/subcommands/actions.h"
#include "client/pipeline/pipeline.h"
#include "common/decoder.h"
#include "common/file.h"
#include "common/status.h"
#include "worker/machine/cpus.h"
#include "worker/worker.h"

namespace towline::cli {
namespace {

constexpr size_t kMaxShownItemBytes = 1000;
constexpr uint32_t kMaxDefaultSlots = 256;

// Returns the file as UTF-8, or enough of it to be refused. It can be a pipe, as in `<(make-spec)`.
absl::StatusOr<std::string> ReadSpecFile(const std::string& path) {
  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor file, OpenFile(path, O_RDONLY));
  std::string bytes;
  std::array<char, 16 * kKiB> buffer;
  while (const ssize_t size = read(file.get(), buffer.data(), buffer.size())) {
    if (size < 0) return SystemError(errno, path);
    bytes.append(buffer.data(), static_cast<size_t>(size));
    if (bytes.size() > spec::kMaxSpecBytes) return bytes;
  }
  absl::StatusOr<std::string> text = DecodeIfUtf16(std::move(bytes));
  if (text.ok() && !absl::StrContains(*text, '\0')) return text;
  return absl::InvalidArgumentError(path + " is not text; save it as UTF-8");
}

absl::StatusOr<spec::Graph> LoadSpec(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadSpecFile(path);
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  return spec::ReadSpec(*text, path);
}

struct ConsoleFlags {
  OutputFlags output;
  bool fail_fast = false;
};

// The standard streams of a run.
class Streams final : public spec::Console {
 public:
  Streams(const ConsoleFlags& flags, Blobs& blobs)
      : flags_(flags),
        progress_(flags.output.progress && CanShowProgress() && isatty(STDIN_FILENO) == 0),
        printer_(flags.output, blobs) {}

  absl::Status ReadInput(absl::FunctionRef<absl::Status(std::string)> add,
                         absl::FunctionRef<absl::Status()> flush) override {
    ItemSplitter splitter(flags_.output.nul ? Separator::kNul : Separator::kLine, add);
    TOWLINE_RETURN_IF_ERROR(ReadStdin(stop_, [&](absl::string_view piece) {
      TOWLINE_RETURN_IF_ERROR(splitter.Add(piece));
      return flush();
    }));
    return splitter.Finish();
  }

  void StopInput() override { stop_.Set(); }

  absl::Status Print(absl::Span<const Item> items) override {
    const absl::MutexLock lock(&mutex_);
    for (const Item& item : items) {
      if (item.failure != nullptr) return FailureToStatus(*item.failure);
      TOWLINE_RETURN_IF_ERROR(printer_.AddLine(*item.packet));
    }
    return printer_.Flush();
  }

  absl::Status Tick(const std::vector<pipeline::ModuleStats>& stages) override {
    TOWLINE_RETURN_IF_ERROR(CheckSignal());
    const absl::MutexLock lock(&mutex_);
    halted_ = flags_.fail_fast && failures_ > 0;
    if (halted_) return absl::CancelledError("an item has failed");
    if (progress_) {
      std::string line;
      for (const pipeline::ModuleStats& stage : stages) {
        absl::StrAppend(&line, line.empty() ? "" : ", ", stage.name, " ", stage.passes);
      }
      ShowProgress(failures_ == 0 ? line : absl::StrCat(failures_, " failed; ", line));
    }
    return CheckReader();
  }

  bool interrupted() const override { return CaughtSignal() != 0; }

  void OnFailure(const std::string& stage, absl::string_view item,
                 const v1::Failure& failure) override {
    const absl::MutexLock lock(&mutex_);
    ++failures_;
    const std::string subject =
        absl::StrCat("stage `", stage, "` (", item.substr(0, kMaxShownItemBytes),
                     item.size() > kMaxShownItemBytes ? "...)" : ")");
    printer_.AddFailure(subject, failure).IgnoreError();  // Stdout has nothing to flush.
  }

  void OnStderr(absl::string_view bytes) override {
    const absl::MutexLock lock(&mutex_);
    WriteStderr(bytes);
  }

  void OnNote(const std::string& text) override {
    const absl::MutexLock lock(&mutex_);
    Note(text);
  }

  uint64_t failures() const {
    const absl::MutexLock lock(&mutex_);
    return failures_;
  }

  // Whether --fail-fast has ended the run.
  bool halted() const {
    const absl::MutexLock lock(&mutex_);
    return halted_;
  }

 private:
  const ConsoleFlags flags_;
  const bool progress_;
  Latch stop_;

  // It also guards the terminal.
  mutable absl::Mutex mutex_;
  Printer printer_ ABSL_GUARDED_BY(mutex_);
  uint64_t failures_ ABSL_GUARDED_BY(mutex_) = 0;
  bool halted_ ABSL_GUARDED_BY(mutex_) = false;
};

class RunAction final : public Subcommand {
 public:
  explicit RunAction(ConnectionFlags& connection) : connection_(connection) {}

  Help help() const override {
    return {"run", "Pass the lines of stdin through the stages of a spec", "SPEC",
            "With no address it needs no server. A run with --data or --name outlasts Ctrl-C and\n"
            "any crash: give the same command and the same input again.\n\n"
            "Exit status: 0 all succeeded, 1 some items failed, 2 wrong usage, spec or input,\n"
            "3 the coordinator could not be reached or refused, 130 interrupted.\n\n"
            "Example:\n"
            "  towline pipeline run crawl.textproto --profile < urls.txt\n"
            "  towline pipeline run crawl.textproto --data .towline < urls.txt >> pages.txt\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("SPEC", path_, "A PipelineSpec in protobuf's text format");
    flags.Switch("--profile", options_.profile, "Show where each stage's time went, at the end");
    flags.Switch("--fail-fast", console_.fail_fast, "Stop when an item fails");
    flags.Value("-j,--jobs", "N", jobs_, "With no server, run N tasks at once (all that may)");
    flags.Value("--name", "NAME", options_.name, "Keep the run (with --data: as the spec's name)");
    flags.Switch("--retry-failed", options_.retry_failed, "Put its failed items back");
    flags.Switch("--new-input", options_.new_input, "Add stdin to it: these are other lines");
    flags.Switch("--fresh", options_.fresh, "Forget it, and start over");
    flags.Value("--keep", "TIME", keep_, "Forget a new run once it is unused for this long");
    flags.Switch("-0,--null", console_.output.nul, "NUL, not newline, ends items in and out");
    flags.Switch("--no-progress", console_.output.progress, "Show no progress, even on a terminal",
                 false);
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_ASSIGN_OR_RETURN(const spec::Graph graph, LoadSpec(path_));
    TOWLINE_RETURN_IF_ERROR(ChoosePlace());
    TOWLINE_RETURN_IF_ERROR(CheckPlace(graph));
    std::error_code error;  // If our folder is gone, commands get a scratch folder.
    options_.folder = std::filesystem::current_path(error).string();
    if (!graph.EdgesOf(spec::kStdin).empty()) NoteIfStdinIsTerminal();
    CatchSignals(1);
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             options_.embedded
                                 ? Connection::Embed(connection_, LocalWorker{Slots(graph)})
                                 : Connection::Open(connection_));
    Streams streams(console_, connection->client().blobs());
    const spec::RunResult result = spec::Run(graph, connection->client(), options_, streams);
    EraseProgress();
    return Conclude(result, streams);
  }

 private:
  bool named() const { return !options_.name.empty(); }

  absl::Status ChoosePlace() {
    options_.embedded = !connection_.NamesCluster();
    const bool has_data = !connection_.data_folder.empty();
    if (has_data && !named()) options_.name = std::filesystem::path(path_).stem().string();
    if (named() || has_data) {
      TOWLINE_RETURN_IF_ERROR(WithContext(spec::CheckName(options_.name),
                                          "the run `" + options_.name + "` needs another --name"));
    }
    if (options_.embedded && !has_data && named()) {
      return absl::InvalidArgumentError("--name needs --data or --address, to keep the run in");
    }
    if (!named() && (options_.fresh || options_.retry_failed || options_.new_input || keep_)) {
      return absl::InvalidArgumentError(
          "--fresh, --retry-failed, --new-input and --keep need --data, or --address and --name");
    }
    if (keep_.has_value()) options_.keep = *keep_;
    if (options_.embedded || !jobs_.has_value()) return absl::OkStatus();
    return absl::InvalidArgumentError("on a cluster, set `parallelism` in the spec instead of -j");
  }

  // Refuses what would wait for ever, or lose items that are not the run's own.
  absl::Status CheckPlace(const spec::Graph& graph) const {
    for (const spec::Stage& stage : graph.stages) {
      const v1::PipelineStage& own = stage.spec;
      const bool plain = own.required_labels().empty() && own.resources().empty();
      if (!options_.embedded || (plain && (stage.is_command() || own.handler() == kEchoHandler))) {
        continue;
      }
      return absl::InvalidArgumentError(
          absl::StrCat("the stage `", own.name(), "` needs a cluster, for ",
                       plain ? "the handler `" + own.handler() + "`" : "its labels or resources",
                       ": give --address"));
    }
    for (const spec::Edge& edge : graph.edges) {
      if (!edge.queue.external() || named() || !(options_.embedded || edge.reader.has_value())) {
        continue;
      }
      return absl::InvalidArgumentError(absl::StrCat(
          "the external queue `", edge.queue.name(), "` needs --data, or --address",
          edge.reader.has_value() ? " and --name, so that items taken from it are kept" : ""));
    }
    return absl::OkStatus();
  }

  uint32_t Slots(const spec::Graph& graph) const {
    uint32_t sum = 0;
    for (const spec::Stage& stage : graph.stages) sum += stage.spec.parallelism();
    return jobs_.has_value() ? jobs_->For(UsableCpus()) : std::min(sum, kMaxDefaultSlots);
  }

  absl::StatusOr<int> Conclude(const spec::RunResult& result, const Streams& streams) const {
    if (options_.profile && !result.stages.empty()) {
      WriteStderr(pipeline::FormatProfile(result.stages));
    }
    for (const pipeline::ModuleStats& stage : result.stages) {
      if (stage.dropped == 0) continue;
      Note(absl::StrCat("stage `", stage.name, "` dropped ", Count(stage.dropped, "item"),
                        " that met none with the same timestamp"));
    }
    if (streams.failures() > 0) Note(Count(streams.failures(), "item") + " failed");
    for (const spec::RunResult::Failed& failed : result.failed) {
      Note(absl::StrCat(Count(failed.items, "failed item"), " kept; ",
                        failed.retryable ? "run again with --retry-failed, or " : "", "see: ",
                        CommandFor("queue", connection_, "get"), " --peek ", failed.queue));
    }
    if (named() && absl::IsCancelled(result.status) && !IsClosedPipe(result.status)) {
      Note("stopped; to resume, give the same command and input again");
    }
    const auto idle = [](const pipeline::ModuleStats& stage) { return stage.passes == 0; };
    if (named() && result.status.ok() && std::ranges::all_of(result.stages, idle)) {
      Note("nothing was left to do for the stages; --fresh starts over");
    }
    if (streams.halted()) return kExitTasksFailed;
    TOWLINE_RETURN_IF_ERROR(result.status);
    return streams.failures() > 0 || !result.failed.empty() ? kExitTasksFailed : kExitOk;
  }

  ConnectionFlags& connection_;
  std::string path_;
  std::optional<JobCount> jobs_;
  std::optional<absl::Duration> keep_;
  spec::RunOptions options_;
  ConsoleFlags console_;
};

class GraphAction final : public Subcommand {
 public:
  explicit GraphAction(ConnectionFlags& /*connection*/) {}

  Help help() const override {
    return {"graph", "Check a spec, and print it in Graphviz's DOT language", "SPEC",
            "Example:\n"
            "  towline pipeline graph crawl.textproto | dot -Tsvg > crawl.svg\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("SPEC", path_, "A PipelineSpec in protobuf's text format");
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_ASSIGN_OR_RETURN(const spec::Graph graph, LoadSpec(path_));
    TOWLINE_RETURN_IF_ERROR(Print(spec::ToDot(graph)));
    return kExitOk;
  }

 private:
  std::string path_;
};

class ReleaseAction final : public Subcommand {
 public:
  explicit ReleaseAction(ConnectionFlags& connection) : connection_(connection) {}

  Help help() const override {
    return {"release", "Stop a named run, and forget it with all its items", "NAME",
            "Example:\n"
            "  towline pipeline release crawl --data .towline\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("NAME", name_, "The run. `towline queue list` shows it as pipeline/NAME/...");
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_RETURN_IF_ERROR(spec::CheckName(name_));
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_));
    TOWLINE_RETURN_IF_ERROR(spec::ReleaseRun(connection->client(), name_));
    return kExitOk;
  }

 private:
  ConnectionFlags& connection_;
  std::string name_;
};

class Pipeline final : public WithActions {
 public:
  Help help() const override {
    return {"pipeline", "Run a graph of commands and handlers on a stream of items",
            "run SPEC | graph SPEC | release NAME",
            "A spec lists stages, and each reads the one before it unless it says otherwise:\n"
            "  stages { name: \"find\" command: [\"find\", \"{}\", \"-type\", \"f\"] emit: "
            "EMIT_LINES }\n"
            "  stages { name: \"sum\" command: \"sha256sum\" parallelism: 8 ordered: true }\n"
            "`towline pipeline ACTION --help` lists an action's flags.\n\n"
            "Example:\n"
            "  echo /etc | towline pipeline run sums.textproto --profile\n"};
  }

  std::vector<std::unique_ptr<Subcommand>> Actions() override {
    return Make<RunAction, GraphAction, ReleaseAction>();
  }
};

}  // namespace

std::unique_ptr<Subcommand> PipelineSubcommand() { return std::make_unique<Pipeline>(); }

}  // namespace towline::cli
