#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cli/connect/shared_folder.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "cli/subcommands/access_flags.h"
#include "common/endpoint.h"
#include "common/limits.h"
#include "common/net/grpc_log.h"
#include "common/program.h"
#include "common/status.h"
#include "common/time.h"
#include "server/rpc/server.h"
#include "server/store/storage.h"
#include "server/web/web_server.h"

namespace towline::cli {
namespace {

constexpr absl::Duration kTimeForLocksToGo = absl::Milliseconds(250);

absl::StatusOr<std::string> DefaultDataFolder() {
  if (const std::string state = GetEnv("XDG_STATE_HOME"); !state.empty()) return state + "/towline";
  if (const std::string home = GetEnv("HOME"); !home.empty()) return home + "/.local/state/towline";
  return absl::InvalidArgumentError("$HOME is not set, so give --data DIR");
}

class Serve final : public Subcommand {
 public:
  Help help() const override {
    return {"serve", "Run a coordinator", "",
            "It prints `listening on HOST:PORT` when it is ready. Whoever has the token can run\n"
            "anything on the workers. SIGTERM or Ctrl-C stops it, and loses nothing. With\n"
            "--store, further coordinators on the same database are standbys.\n\n"
            "Example:\n"
            "  towline serve --listen 127.0.0.1:7420 --data /var/lib/towline\n"
            "  towline serve --listen 0.0.0.0:7420 --tls-auto   # for other machines\n"};
  }

  void Declare(Flags& flags) override {
    flags.Value("--listen", "HOST:PORT", options_.listen,
                "Or unix:PATH; port 0 picks a free one (127.0.0.1:7420)");
    flags.Value("--http", "HOST:PORT", http_,
                "Serve the dashboard, /metrics, /healthz and /readyz");
    flags.Value("--data", "DIR", options_.data_folder, "The state (~/.local/state/towline)");
    flags.Value("--store", "URL", options_.store_url,
                "Keep the state in PostgreSQL instead ($TOWLINE_STORE)");
    flags.Value("--blobs", "PLACE", options_.blobs,
                "Move large values to a shared DIR, s3://BUCKET/PREFIX, or back: none");
    flags.Switch("--claim-blobs", options_.claim_blobs,
                 "Use them though the store was restored, or you have moved them");
    flags.Value("--lease", "TIME", options_.lease,
                absl::StrCat("Let another take over after this long a silence (",
                             absl::FormatDuration(kDefaultLease), ")"));
    flags.Value("--scratch", "DIR", scratch_,
                "Listen on DIR/socket until stdin ends; keep nothing but --data");
    access_.Declare(flags);
    flags.Switch("--no-sync", options_.sync, "Do not wait for the disk: power loss can lose work",
                 false);
    flags.Switch("--drop-damaged", options_.drop_damaged,
                 "Delete groups with a damaged record, instead of refusing to start");
    core::Options& limits = options_.limits;
    flags.Value("--max-tasks", "N", limits.max_tasks,
                absl::StrCat("Refuse more unreleased tasks (", limits.max_tasks, ")"));
    flags.Value("--max-groups", "N", limits.max_groups,
                absl::StrCat("Refuse more groups (", limits.max_groups, ")"));
    flags.Value("--max-topics", "N", limits.max_topics,
                absl::StrCat("Refuse more topics (", limits.max_topics, ")"));
    flags.Value("--max-queues", "N", limits.max_queues,
                absl::StrCat("Refuse more queues (", limits.max_queues, ")"));
    flags.Value("--max-streams", "N", options_.max_streams,
                absl::StrCat("Refuse more open calls and workers (", options_.max_streams, ")"));
    flags.Value("--cache-mib", "N", cache_mib_,
                absl::StrCat("Memory for inputs and results (", limits.cache_bytes / kMiB, ")"));
    flags.Value("--blob-grace", "TIME", limits.blob_grace,
                absl::StrCat("Keep a blob that no task names this long (",
                             absl::FormatDuration(limits.blob_grace), ")"));
  }

  absl::StatusOr<int> Run() override {
    if (cache_mib_.has_value()) options_.limits.cache_bytes = *cache_mib_ * kMiB;
    TOWLINE_RETURN_IF_ERROR(ChooseStorage());
    TOWLINE_RETURN_IF_ERROR(access_.Complete());
    LimitHandshakeLogs(/*of_server=*/true);
    RaiseOpenFileLimit();
    CatchSignals(1);
    Latch stopped;
    absl::Status deposed;
    options_.on_deposed = [&](const absl::Status& cause) {
      deposed = cause;
      stopped.Set();
    };
    TOWLINE_ASSIGN_OR_RETURN(std::unique_ptr<Server> server,
                             shares_folder() ? StartAsHost() : Server::Start(options_));
    TOWLINE_ASSIGN_OR_RETURN(std::unique_ptr<WebServer> web, StartWeb(*server));
    Note(absl::StrCat("data in ", options_.store_url.empty() ? options_.data_folder : "PostgreSQL",
                      ", ", access_.DescribeTokens()));
    access_.Explain(*server);
    if (web != nullptr) Note(web->Invitation());
    // A coordinator whose stdout nobody reads is still of use.
    Print(absl::StrCat("listening on ", server->address(), "\n")).IgnoreError();
    bool stdin_ended = false;
    std::thread watcher([&] {
      stdin_ended = !scratch_.empty() && stopped.AwaitEndOfStdin();
      if (stdin_ended) raise(SIGTERM);
    });
    stopped.AwaitSignal();
    stopped.Set();
    watcher.join();
    web.reset();
    server.reset();
    if (stdin_ended) DeleteScratch();
    TOWLINE_RETURN_IF_ERROR(deposed);
    return kExitOk;
  }

 private:
  absl::Status ChooseStorage() {
    std::string& folder = options_.data_folder;
    std::string& url = options_.store_url;
    if (!scratch_.empty()) {
      if (!url.empty() || options_.blobs.has_value() || options_.listen != ServerOptions().listen) {
        return absl::InvalidArgumentError(
            "--scratch takes the place of --store, --blobs and --listen");
      }
      options_.limits.scratch = folder.empty();
      if (folder.empty()) folder = scratch_ + "/towline-scratch";
      options_.plain_socket = scratch_ + "/plain";
      options_.listen = absl::StrCat("unix:", scratch_, "/socket");
    }
    if (folder.empty() && url.empty()) url = GetEnv("TOWLINE_STORE");
    if (!url.empty()) {
      if (folder.empty() && options_.sync) return absl::OkStatus();
      return absl::InvalidArgumentError("--store excludes --data and --no-sync");
    }
    if (folder.empty()) {
      TOWLINE_ASSIGN_OR_RETURN(folder, DefaultDataFolder());
    }
    return absl::OkStatus();
  }

  bool shares_folder() const { return !scratch_.empty() && !options_.limits.scratch; }

  // Uses the data folder as `map --data` does.
  absl::StatusOr<std::unique_ptr<Server>> StartAsHost() {
    TOWLINE_ASSIGN_OR_RETURN(SharedFolder opened, SharedFolder::Open(options_.data_folder));
    SharedFolder& folder = shared_folder_.emplace(std::move(opened));
    TOWLINE_RETURN_IF_ERROR(folder.BecomeHost());

    std::error_code ignored;
    const std::filesystem::path socket = std::filesystem::absolute(scratch_ + "/socket", ignored);
    core::Options& limits = options_.limits;
    limits.default_keep = kLongestDuration;
    limits.had_workers = std::filesystem::exists(options_.plain_socket, ignored);
    limits.had_clients = limits.had_workers || folder.HasCompany();

    // A host that was killed gives up its locks one by one.
    absl::StatusOr<std::unique_ptr<Server>> server = Server::Start(options_);
    if (absl::IsFailedPrecondition(server.status())) {
      absl::SleepFor(kTimeForLocksToGo);
      server = Server::Start(options_);
    }
    if (server.ok()) folder.Announce({.address = absl::StrCat("unix:", socket.string())});
    return server;
  }

  // Null without --http.
  absl::StatusOr<std::unique_ptr<WebServer>> StartWeb(Server& server) const {
    if (http_.empty()) return nullptr;
    return WebServer::Start({.listen = http_, .plaintext = options_.plaintext}, server.access(),
                            server.view());
  }

  // Leaves whatever else is in the folder, and then the folder too.
  void DeleteScratch() const {
    std::error_code ignored;
    if (options_.limits.scratch) std::filesystem::remove_all(options_.data_folder, ignored);
    std::filesystem::remove(scratch_ + "/socket", ignored);
    std::filesystem::remove(options_.plain_socket, ignored);
    rmdir(scratch_.c_str());
  }

  ServerOptions options_;
  std::string http_;
  std::string scratch_;
  std::optional<SharedFolder> shared_folder_;
  AccessFlags access_{options_};
  std::optional<uint32_t> cache_mib_;
};

}  // namespace

std::unique_ptr<Subcommand> ServeSubcommand() { return std::make_unique<Serve>(); }

}  // namespace towline::cli
