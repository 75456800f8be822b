#include "cli/connect/connection.h"

#include <glog/logging.h>

#include <filesystem>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cli/shell/signals.h"
#include "cli/shell/terminal.h"
#include "common/file.h"
#include "common/status.h"
#include "server/embedded/embedded.h"
#include "server/store/sqlite/folder_owner.h"
#include "worker/command.h"

namespace towline::cli {
namespace {

// How long leaving may take when the coordinator does not answer.
constexpr absl::Duration kCloseTimeout = absl::Seconds(3);

// So that a mistyped path does not put a store among the user's files. A coordinator that is
// starting has made its lock, or nothing yet.
bool IsDataFolder(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::is_directory(path, error) &&
         (std::filesystem::is_empty(path, error) || std::filesystem::exists(path / "lock", error) ||
          std::filesystem::exists(path / "towline.db", error));
}

}  // namespace

void DeclareEndpoint(Flags& flags, Endpoint& endpoint) {
  flags.Value("--address", "HOST:PORT", endpoint.address,
              "The coordinator ($TOWLINE_ADDRESS, or 127.0.0.1:7420)");
  flags.Value("--token-file", "PATH", endpoint.token_file,
              "Its token ($TOWLINE_TOKEN_FILE, or the file that serve made)");
  flags.Value("--namespace", "NAME", endpoint.name_space,
              "The scope of names and workers ($TOWLINE_NAMESPACE)");
  flags.Value("--join", "PATH", endpoint.join,
              "Address, trust and token from serve --tls-auto ($TOWLINE_JOIN)");
  flags.Value("--tls-ca", "PATH", endpoint.tls_ca,
              "Use TLS, trusting this file, or `system` ($TOWLINE_TLS_CA)");
  flags.Value("--tls-name", "NAME", endpoint.tls_name,
              "The name in its certificate, if not the host ($TOWLINE_TLS_NAME)");
  flags.Value("--tls-cert", "PATH", endpoint.tls_cert, "A client certificate ($TOWLINE_TLS_CERT)");
  flags.Value("--tls-key", "PATH", endpoint.tls_key, "Its key ($TOWLINE_TLS_KEY)");
}

void ConnectionFlags::Declare(Flags& flags) {
  DeclareEndpoint(flags, endpoint);
  flags.Value("--patience", "TIME", client.patience,
              "How long to wait for a coordinator that went away (1m)");
}

void ConnectionFlags::DeclareWithData(Flags& flags) {
  flags.Value("--data", "DIR", data_folder,
              "Keep or find the state in this folder, with no server");
  Declare(flags);
}

bool ConnectionFlags::NamesCluster() const {
  if (!endpoint.address.empty() || !endpoint.join.empty()) return true;
  if (!data_folder.empty()) return false;
  if (const std::string address = GetEnv("TOWLINE_ADDRESS"); !address.empty()) {
    Note("running on " + address + ", as $TOWLINE_ADDRESS says");
    return true;
  }
  if (GetEnv("TOWLINE_JOIN").empty()) return false;
  Note("running on the cluster that $TOWLINE_JOIN names");
  return true;
}

Connection::Connection(ConnectionFlags flags) : flags_(std::move(flags)) {}

Connection::~Connection() {
  const absl::Time deadline = absl::Now() + kCloseTimeout;
  // What a subcommand submits, it waits for, so an error here has nothing new to tell.
  if (remote_.has_value()) remote_->Close(deadline).IgnoreError();
  closing_.Notify();
  if (heir_.joinable()) heir_.join();
  const absl::MutexLock lock(&mutex_);
  worker_stopper_.reset();
  worker_.reset();
  if (embedded_ == nullptr) return;
  const absl::Status status = embedded_->Stop(absl::Now() + kCloseTimeout);
  if (!status.ok()) Note(status.message());
}

absl::StatusOr<std::unique_ptr<Connection>> Connection::Open(const ConnectionFlags& flags) {
  std::unique_ptr<Connection> connection = absl::WrapUnique(new Connection(flags));
  if (flags.data_folder.empty()) {
    connection->endpoint_ = flags.endpoint;
    TOWLINE_ASSIGN_OR_RETURN(connection->remote_, Client::Connect(flags.endpoint, flags.client));
    connection->client_ = &*connection->remote_;
  } else if (IsDataFolder(flags.data_folder)) {
    TOWLINE_RETURN_IF_ERROR(connection->Enter(/*may_be_guest=*/true));
  } else {
    return absl::InvalidArgumentError(absl::StrCat("there is no data folder ", flags.data_folder));
  }
  return connection;
}

absl::StatusOr<std::unique_ptr<Connection>> Connection::Embed(
    const ConnectionFlags& flags, const std::optional<LocalWorker>& worker) {
  std::unique_ptr<Connection> connection = absl::WrapUnique(new Connection(flags));
  TOWLINE_RETURN_IF_ERROR(connection->Enter(/*may_be_guest=*/false));
  if (worker.has_value()) TOWLINE_RETURN_IF_ERROR(connection->RunTasks(*worker));
  return connection;
}

absl::Status Connection::RunTasks(const LocalWorker& worker) {
  const absl::MutexLock lock(&mutex_);
  wanted_worker_ = worker;
  return embedded_ == nullptr ? absl::OkStatus() : StartWorker();
}

bool Connection::is_idle() const {
  const absl::MutexLock lock(&mutex_);
  return embedded_ != nullptr && worker_ == nullptr;
}

absl::Status Connection::Enter(bool may_be_guest) {
  if (!flags_.endpoint.address.empty()) {
    return absl::InvalidArgumentError("give --data or --address, not both");
  }
  if (!flags_.endpoint.join.empty()) {
    return absl::InvalidArgumentError("give --data or --join, not both");
  }
  if (const std::string& path = flags_.data_folder; !path.empty()) {
    TOWLINE_ASSIGN_OR_RETURN(SharedFolder folder, SharedFolder::Open(path));
    folder_.emplace(std::move(folder));
    if (!may_be_guest) TOWLINE_RETURN_IF_ERROR(folder_->BecomeHost());
  }
  // The host may be about to listen, or about to leave.
  const absl::Time deadline = absl::Now() + flags_.client.patience;
  while (folder_.has_value() && !folder_->TryToHost()) {
    // The link of a host on another machine leads nowhere.
    TOWLINE_RETURN_IF_ERROR(AdmitReader(flags_.data_folder).status());
    if (JoinHost().ok()) return absl::OkStatus();
    if (absl::Now() >= deadline || CaughtSignal() != 0) return folder_->InUse();
    absl::SleepFor(kHostPollInterval);
  }
  const absl::MutexLock lock(&mutex_);
  TOWLINE_RETURN_IF_ERROR(Host(/*take_over=*/!may_be_guest));
  endpoint_ = embedded_->endpoint();
  client_ = &embedded_->client();
  return absl::OkStatus();
}

absl::Status Connection::JoinHost() {
  endpoint_ = folder_->HostEndpoint();
  endpoint_.name_space = flags_.endpoint.name_space;
  TOWLINE_ASSIGN_OR_RETURN(remote_, Client::Connect(endpoint_, flags_.client));
  client_ = &*remote_;
  heir_ = std::thread([this] { AwaitTurnAsHost(); });
  return absl::OkStatus();
}

void Connection::AwaitTurnAsHost() {
  while (!closing_.WaitForNotificationWithTimeout(kHostPollInterval)) {
    if (!folder_->TryToHost()) continue;
    const absl::MutexLock lock(&mutex_);
    const absl::Status status = Host(/*take_over=*/false);
    LOG_IF(ERROR, !status.ok()) << "cannot take over the data folder: " << status.message();
    return;
  }
}

absl::Status Connection::Host(bool take_over) {
  EmbeddedOptions options = {
      .data_folder = flags_.data_folder,
      .take_over = take_over,
      .had_clients = remote_.has_value() || (folder_.has_value() && folder_->HasCompany()),
      .run_worker = false,
      .client = flags_.client};
  options.worker.endpoint.name_space = flags_.endpoint.name_space;
  TOWLINE_ASSIGN_OR_RETURN(embedded_, Embedded::Start(std::move(options)));
  if (folder_.has_value()) folder_->Announce(embedded_->endpoint());
  return wanted_worker_.has_value() ? StartWorker() : absl::OkStatus();
}

absl::Status Connection::StartWorker() {
  // It ends with its coordinator and never returns, so the next run must not wait for it.
  WorkerOptions options = {.endpoint = embedded_->endpoint(),
                           .slots = wanted_worker_->slots,
                           .adoption_grace = absl::Milliseconds(1)};
  if (!wanted_worker_->group.empty()) {
    options.labels[LocalWorker::kGroupLabel] = wanted_worker_->group;
  }
  const Gpus& gpus = wanted_worker_->gpus;
  if (!gpus.ids.empty()) options.resources[kGpuResource] = static_cast<uint32_t>(gpus.ids.size());
  worker_ = std::make_unique<Worker>(std::move(options));
  TOWLINE_RETURN_IF_ERROR(HandleCommands(*worker_, gpus));
  // At once, since the same signal may be ending its commands.
  worker_stopper_.emplace([worker = worker_.get()](int) { worker->Drain(absl::ZeroDuration()); });
  TOWLINE_RETURN_IF_ERROR(worker_->Start());
  return worker_->WaitUntilConnected(flags_.client.patience);
}

GroupRef ParseGroup(const std::string& text) {
  uint64_t id = 0;
  const bool by_id = absl::StartsWith(text, "@") && absl::SimpleAtoi(text.substr(1), &id);
  return by_id ? GroupRef::Id(id) : GroupRef(text);
}

std::string GroupLabel(const v1::GroupInfo& group) {
  return group.name().empty() ? absl::StrCat("@", group.id()) : group.name();
}

absl::StatusOr<v1::GroupInfo> FindReadableGroup(Client& client, const std::string& text) {
  TOWLINE_ASSIGN_OR_RETURN(v1::GroupInfo group, client.GetGroup(ParseGroup(text)));
  if (!group.name().empty()) return group;
  return absl::InvalidArgumentError(absl::StrCat(
      "the group ", text, " has no name, so only its own client can read its results"));
}

std::string CommandFor(const std::string& subcommand, const ConnectionFlags& flags,
                       const std::string& group, const std::string& flag) {
  std::vector<std::string> words = {"towline", subcommand};
  const auto add = [&words](const char* flag, const std::string& value) {
    if (!value.empty()) words.insert(words.end(), {flag, value});
  };
  add("--data", flags.data_folder);
  add("--address", flags.endpoint.address);
  add("--token-file", flags.endpoint.token_file);
  add("--namespace", flags.endpoint.name_space);
  add("--join", flags.endpoint.join);
  add("--tls-ca", flags.endpoint.tls_ca);
  add("--tls-name", flags.endpoint.tls_name);
  add("--tls-cert", flags.endpoint.tls_cert);
  add("--tls-key", flags.endpoint.tls_key);
  if (!flag.empty()) words.push_back(flag);
  if (absl::StartsWith(group, "-")) words.emplace_back("--");
  words.push_back(group);
  return QuoteCommand(words);
}

std::string WhyIdle(const ConnectionFlags& flags, const v1::GroupInfo& group) {
  return absl::StrCat("nothing runs until: ", CommandFor("wait", flags, group.name()));
}

}  // namespace towline::cli
