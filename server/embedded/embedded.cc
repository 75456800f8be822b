#include "server/embedded/embedded.h"

#include <glog/logging.h>
#include <stdlib.h>  // NOLINT(modernize-deprecated-headers): mkdtemp is not in <cstdlib>.
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "common/time.h"
#include "server/rpc/server.h"

namespace towline {
namespace {

constexpr absl::string_view kFolderPattern = "/towline-XXXXXX";
constexpr absl::string_view kSocketName = "/socket";
constexpr absl::Duration kStartTimeout = absl::Minutes(1);

// How often a drain that has not ended looks whether it ever can.
constexpr absl::Duration kStallCheckInterval = absl::Milliseconds(200);

// Closing the client takes a round trip, even when the drain has used up the caller's deadline.
constexpr absl::Duration kShortestClose = absl::Seconds(5);

// Whether a private folder in `parent` can hold the socket. The kernel limits the length of its
// path, and an address gives a meaning to characters such as "," and "%".
bool SuitsSocket(absl::string_view parent) {
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("/._-", c); };
  return absl::StartsWith(parent, "/") && std::ranges::all_of(parent, plain) &&
         parent.size() + kFolderPattern.size() + kSocketName.size() < sizeof(sockaddr_un::sun_path);
}

absl::StatusOr<std::string> MakePrivateFolder() {
  std::string parent = GetEnv("TMPDIR");
  if (!SuitsSocket(parent)) parent = "/tmp";
  std::string path = absl::StrCat(parent, kFolderPattern);
  if (mkdtemp(path.data()) != nullptr) return path;
  const int error = errno;
  return SystemError(error, absl::StrCat("cannot make a folder in ", parent, " (see $TMPDIR)"));
}

// Waits for the client's tasks. `groups` loses those that are done, so that a next call goes on.
absl::Status AwaitTasks(Client& client, std::vector<std::string>& groups, absl::Time deadline) {
  TOWLINE_RETURN_IF_ERROR(client.Drain(deadline));
  // Tasks from Enqueue or a streaming Map have no futures.
  for (; !groups.empty(); groups.pop_back()) {
    const absl::StatusOr<v1::GroupInfo> group = client.GetGroup(groups.back(), deadline);
    if (absl::IsNotFound(group.status())) continue;
    TOWLINE_RETURN_IF_ERROR(group.status());
    if (group->counts().waiting() + group->counts().running() == 0) continue;
    // Asking for the failures waits for every task, and fetches few results.
    ResultStream<> failures = client.Results(
        groups.back(), {.only_failed = true, .leave_blobs = true, .deadline = deadline});
    absl::StatusOr<std::optional<Result<>>> next = failures.Next();
    while (next.ok() && next->has_value()) next = failures.Next();
    if (!absl::IsNotFound(next.status())) TOWLINE_RETURN_IF_ERROR(next.status());
  }
  return absl::OkStatus();
}

// Returns why the waiting tasks wait if every unfinished group is stalled, else nothing.
absl::StatusOr<std::string> FindStall(Client& client, absl::Time deadline) {
  TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::GroupInfo> groups, client.ListGroups(deadline));
  std::vector<std::string> reasons;
  for (const v1::GroupInfo& group : groups) {
    if (!group.stalled() && group.counts().waiting() + group.counts().running() > 0) return "";
    reasons.insert(reasons.end(), group.waiting_reasons().begin(), group.waiting_reasons().end());
  }
  return absl::StrJoin(reasons, "; ");
}

}  // namespace

Embedded::Embedded() = default;

Embedded::~Embedded() {
  const absl::Status status = Close();
  LOG_IF(WARNING, !status.ok()) << "closing the embedded pool: " << status;
}

absl::StatusOr<std::unique_ptr<Embedded>> Embedded::Start(EmbeddedOptions options) {
  std::unique_ptr<Embedded> embedded = absl::WrapUnique(new Embedded());
  TOWLINE_RETURN_IF_ERROR(embedded->Open(std::move(options)));
  return embedded;
}

absl::Status Embedded::Open(EmbeddedOptions options) {
  const absl::MutexLock lock(&mutex_);
  TOWLINE_ASSIGN_OR_RETURN(private_folder_, MakePrivateFolder());
  const bool durable = !options.data_folder.empty();
  const ServerOptions server_options = {
      .listen = absl::StrCat("unix:", private_folder_, kSocketName),
      .data_folder = durable ? options.data_folder : absl::StrCat(private_folder_, "/data"),
      .take_over = options.take_over,
      // The folder is the user's record of what has run, so it must not forget by itself.
      .limits = {.default_keep = kLongestDuration,
                 .scratch = !durable,
                 .had_clients = options.had_clients,
                 .had_workers = false},
  };
  TOWLINE_ASSIGN_OR_RETURN(server_, Server::Start(server_options));
  // The coordinator takes any token. Naming one keeps a cluster's from being looked for.
  endpoint_ = {.address = server_->address(),
               .token = "none",
               .name_space = options.worker.endpoint.name_space};

  if (options.run_worker) {
    options.worker.endpoint = endpoint_;
    // A worker that ends with its coordinator never returns, so the next run must not wait for it.
    options.worker.adoption_grace = absl::Milliseconds(1);
    worker_ = std::make_unique<Worker>(std::move(options.worker));
    if (options.setup) TOWLINE_RETURN_IF_ERROR(options.setup(*worker_));
    TOWLINE_RETURN_IF_ERROR(worker_->Start());
    TOWLINE_RETURN_IF_ERROR(worker_->WaitUntilConnected(kStartTimeout));
  }

  options.client.durable = options.client.durable && durable;
  TOWLINE_ASSIGN_OR_RETURN(client_, Client::Connect(endpoint_, std::move(options.client)));
  return absl::OkStatus();
}

absl::Status Embedded::Close(absl::Time deadline) {
  absl::Status status = Drain(deadline);
  status.Update(Stop(std::max(deadline, absl::Now() + kShortestClose)));
  return status;
}

absl::Status Embedded::Drain(absl::Time deadline) {
  if (worker_ == nullptr || !client_.has_value()) return absl::OkStatus();
  if (const absl::MutexLock lock(&mutex_); server_ == nullptr) return absl::OkStatus();
  std::vector<std::string> groups = client_->groups();
  std::string last_stall;
  while (true) {
    absl::Status status =
        AwaitTasks(*client_, groups, std::min(deadline, absl::Now() + kStallCheckInterval));
    if (!absl::IsDeadlineExceeded(status) || absl::Now() >= deadline) return status;
    // A stall must be seen twice, since one look can fall between two tasks.
    TOWLINE_ASSIGN_OR_RETURN(std::string stall, FindStall(*client_, deadline));
    if (!stall.empty() && stall == last_stall) {
      return absl::FailedPreconditionError(absl::StrCat("some tasks were not run: ", stall));
    }
    last_stall = std::move(stall);
  }
}

absl::Status Embedded::Stop(absl::Time deadline) {
  const absl::MutexLock lock(&mutex_);
  absl::Status status = client_.has_value() ? client_->Close(deadline) : absl::OkStatus();
  if (worker_ != nullptr) worker_->Stop();
  server_.reset();
  if (const std::string folder = std::exchange(private_folder_, ""); !folder.empty()) {
    std::error_code error;
    std::filesystem::remove_all(folder, error);
    if (error) status.Update(SystemError(error.value(), absl::StrCat("cannot remove ", folder)));
  }
  return status;
}

absl::StatusOr<Context> Context::Create(ContextOptions options) {
  Context context;
  if (options.mode == Mode::kEmbedded) {
    TOWLINE_ASSIGN_OR_RETURN(context.owned_, Embedded::Start(std::move(options.embedded)));
  } else {
    TOWLINE_ASSIGN_OR_RETURN(Client client,
                             Client::Connect(options.endpoint, std::move(options.client)));
    context.borrowed_ = std::make_unique<Client>(std::move(client));
  }
  return context;
}

absl::Status Context::Close(absl::Time deadline) {
  return owned_ == nullptr ? borrowed_->Close(deadline) : owned_->Close(deadline);
}

}  // namespace towline
