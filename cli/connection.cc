#include "cli/connection.h"

#include <filesystem>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cli/terminal.h"
#include "common/status.h"
#include "server/embedded/embedded.h"
#include "worker/command.h"

namespace towline::cli {
namespace {

// How long leaving may take when the coordinator does not answer.
constexpr absl::Duration kCloseTimeout = absl::Seconds(3);

}  // namespace

void DeclareEndpoint(Flags& flags, Endpoint& endpoint) {
  flags.Value("--address", "HOST:PORT", endpoint.address,
              "The coordinator ($TOWLINE_ADDRESS, or 127.0.0.1:7420)");
  flags.Value("--token-file", "PATH", endpoint.token_file,
              "Its token ($TOWLINE_TOKEN_FILE, or the file that serve made)");
  flags.Value("--namespace", "NAME", endpoint.name_space,
              "The scope of names and workers ($TOWLINE_NAMESPACE)");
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

Connection::Connection() = default;

Connection::~Connection() {
  const absl::Time deadline = absl::Now() + kCloseTimeout;
  // What a subcommand submits, it waits for, so an error here has nothing new to tell.
  if (remote_.has_value()) remote_->Close(deadline).IgnoreError();
  if (embedded_ == nullptr) return;
  if (const absl::Status status = embedded_->Stop(deadline); !status.ok()) Note(status.message());
}

absl::StatusOr<std::unique_ptr<Connection>> Connection::Open(
    const ConnectionFlags& flags, const std::optional<LocalWorker>& worker) {
  if (!flags.data_folder.empty()) {
    if (std::error_code error; !std::filesystem::is_directory(flags.data_folder, error)) {
      return absl::InvalidArgumentError(
          absl::StrCat("there is no data folder ", flags.data_folder));
    }
    return Embed(flags, worker);
  }
  std::unique_ptr<Connection> connection = absl::WrapUnique(new Connection());
  connection->endpoint_ = flags.endpoint;
  TOWLINE_ASSIGN_OR_RETURN(connection->remote_, Client::Connect(flags.endpoint, flags.client));
  return connection;
}

absl::StatusOr<std::unique_ptr<Connection>> Connection::Embed(
    const ConnectionFlags& flags, const std::optional<LocalWorker>& worker) {
  if (!flags.endpoint.address.empty()) {
    return absl::InvalidArgumentError("give --data or --address, not both");
  }
  EmbeddedOptions options = {
      .data_folder = flags.data_folder,
      .run_worker = worker.has_value(),
      .setup = HandleCommands,
      .client = flags.client,
  };
  options.worker.endpoint.name_space = flags.endpoint.name_space;
  if (worker.has_value()) {
    options.worker.slots = worker->slots;
    if (!worker->group.empty()) options.worker.labels[LocalWorker::kGroupLabel] = worker->group;
  }
  std::unique_ptr<Connection> connection = absl::WrapUnique(new Connection());
  TOWLINE_ASSIGN_OR_RETURN(connection->embedded_, Embedded::Start(std::move(options)));
  connection->endpoint_ = connection->embedded_->endpoint();
  return connection;
}

Client& Connection::client() { return embedded_ == nullptr ? *remote_ : embedded_->client(); }

GroupRef ParseGroup(const std::string& text) {
  uint64_t id = 0;
  const bool by_id = absl::StartsWith(text, "@") && absl::SimpleAtoi(text.substr(1), &id);
  return by_id ? GroupRef::Id(id) : GroupRef(text);
}

std::string GroupLabel(const v1::GroupInfo& group) {
  return group.name().empty() ? absl::StrCat("@", group.id()) : group.name();
}

absl::StatusOr<GroupRef> FindReadableGroup(Client& client, const std::string& text) {
  TOWLINE_ASSIGN_OR_RETURN(const v1::GroupInfo group, client.GetGroup(ParseGroup(text)));
  if (!group.name().empty()) return GroupRef::Id(group.id());
  return absl::InvalidArgumentError(absl::StrCat(
      "the group ", text, " has no name, so only its own client can read its results"));
}

std::string CommandFor(const std::string& subcommand, const ConnectionFlags& flags,
                       const std::string& group) {
  std::vector<std::string> words = {"towline", subcommand};
  const auto add = [&words](const char* flag, const std::string& value) {
    if (!value.empty()) words.insert(words.end(), {flag, value});
  };
  add("--data", flags.data_folder);
  add("--address", flags.endpoint.address);
  add("--token-file", flags.endpoint.token_file);
  add("--namespace", flags.endpoint.name_space);
  if (absl::StartsWith(group, "-")) words.emplace_back("--");
  words.push_back(group);
  return QuoteCommand(words);
}

}  // namespace towline::cli
