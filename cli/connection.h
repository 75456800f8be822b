// How subcommands reach a coordinator, and name its groups.

#ifndef TOWLINE_CLI_CONNECTION_H_
#define TOWLINE_CLI_CONNECTION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "cli/flags.h"
#include "client/client.h"
#include "common/endpoint.h"

namespace towline {
class Embedded;
}  // namespace towline

namespace towline::cli {

// --address, --token-file and --namespace.
void DeclareEndpoint(Flags& flags, Endpoint& endpoint);

struct ConnectionFlags {
  // Those of DeclareEndpoint, and --patience.
  void Declare(Flags& flags);

  // The same, and --data.
  void DeclareWithData(Flags& flags);

  Endpoint endpoint;
  ClientOptions client;
  std::string data_folder;
};

// The worker of an embedded coordinator, which runs commands.
struct LocalWorker {
  // A data folder can hold other groups' unfinished tasks, which nobody has asked to resume. So
  // tasks there require this label, with their group's name as its value.
  static constexpr char kGroupLabel[] = "towline.local-group";

  uint32_t slots = 0;
  std::string group;
};

// A client, and the coordinator too if that is embedded. Destroying it interrupts local tasks.
class Connection {
 public:
  // Connects, or opens the data folder if the flags name one, which must then exist.
  static absl::StatusOr<std::unique_ptr<Connection>> Open(
      const ConnectionFlags& flags, const std::optional<LocalWorker>& worker = std::nullopt);

  // Starts a coordinator in this process, on a temporary folder unless the flags name one.
  static absl::StatusOr<std::unique_ptr<Connection>> Embed(
      const ConnectionFlags& flags, const std::optional<LocalWorker>& worker);

  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  Client& client();
  const Endpoint& endpoint() const { return endpoint_; }

 private:
  Connection();

  Endpoint endpoint_;
  std::unique_ptr<Embedded> embedded_;
  std::optional<Client> remote_;
};

// A group's name, or "@ID" for any group by its id.
GroupRef ParseGroup(const std::string& text);

// The reverse: a group's name, or "@ID" if it has none.
std::string GroupLabel(const v1::GroupInfo& group);

// Looks a group up for reading its results. It refuses one without a name, which would forget them
// before its own client has them.
absl::StatusOr<GroupRef> FindReadableGroup(Client& client, const std::string& text);

// Returns a line such as "towline wait --data .towline thumbs", for a hint to the user.
std::string CommandFor(const std::string& subcommand, const ConnectionFlags& flags,
                       const std::string& group);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_CONNECTION_H_
