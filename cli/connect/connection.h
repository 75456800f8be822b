// How subcommands reach a coordinator, and name its groups.

#ifndef TOWLINE_CLI_CONNECT_CONNECTION_H_
#define TOWLINE_CLI_CONNECT_CONNECTION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "cli/connect/shared_folder.h"
#include "cli/shell/flags.h"
#include "cli/shell/signals.h"
#include "client/client.h"
#include "common/endpoint.h"
#include "worker/machine/gpus.h"

namespace towline {
class Embedded;
class Worker;
}  // namespace towline

namespace towline::cli {

// --address, --token-file, --namespace, --join, and the flags of TLS.
void DeclareEndpoint(Flags& flags, Endpoint& endpoint);

struct ConnectionFlags {
  // Those of DeclareEndpoint, and --patience.
  void Declare(Flags& flags);

  // The same, and --data.
  void DeclareWithData(Flags& flags);

  // For a subcommand that is embedded by default. If only a variable names one, it says so.
  bool NamesCluster() const;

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
  Gpus gpus;
};

// A client, and the coordinator too if that is embedded. Destroying it interrupts local tasks.
class Connection {
 public:
  // Connects, or opens the data folder if the flags name one, which must then exist. If another
  // command has the folder, this is its guest, and takes over when that one ends. It refuses a
  // folder that another machine has.
  static absl::StatusOr<std::unique_ptr<Connection>> Open(const ConnectionFlags& flags);

  // Starts a coordinator in this process, on a temporary folder unless the flags name one. With a
  // `worker` it also calls RunTasks.
  static absl::StatusOr<std::unique_ptr<Connection>> Embed(
      const ConnectionFlags& flags, const std::optional<LocalWorker>& worker);

  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  Client& client() { return *client_; }
  const Endpoint& endpoint() const { return endpoint_; }

  // Starts a worker beside the embedded coordinator; for a guest, once it takes over. It does
  // nothing on a cluster. Call it at most once.
  absl::Status RunTasks(const LocalWorker& worker) ABSL_LOCKS_EXCLUDED(mutex_);

  // Whether the coordinator is in this process and has no worker, so that nothing can run.
  bool is_idle() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  explicit Connection(ConnectionFlags flags);

  absl::Status Enter(bool may_be_guest) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status JoinHost();
  void AwaitTurnAsHost() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Host(bool take_over) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status StartWorker() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ConnectionFlags flags_;
  Endpoint endpoint_;
  std::optional<SharedFolder> folder_;
  std::optional<Client> remote_;
  Client* client_ = nullptr;

  mutable absl::Mutex mutex_;
  std::unique_ptr<Embedded> embedded_ ABSL_GUARDED_BY(mutex_);
  std::optional<LocalWorker> wanted_worker_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Worker> worker_ ABSL_GUARDED_BY(mutex_);
  std::optional<SignalThread> worker_stopper_ ABSL_GUARDED_BY(mutex_);

  absl::Notification closing_;
  std::thread heir_;  // Of a guest.
};

// A group's name, or "@ID" for any group by its id.
GroupRef ParseGroup(const std::string& text);

// The reverse: a group's name, or "@ID" if it has none.
std::string GroupLabel(const v1::GroupInfo& group);

// Looks a group up for reading its results. It refuses one without a name, which would forget them
// before its own client has them.
absl::StatusOr<v1::GroupInfo> FindReadableGroup(Client& client, const std::string& text);

// Returns a line such as "towline wait --data .towline thumbs", for a hint to the user.
std::string CommandFor(const std::string& subcommand, const ConnectionFlags& flags,
                       const std::string& group, const std::string& flag = "");

// Says why the tasks of a group in a data folder wait while no command runs them, and what to do.
std::string WhyIdle(const ConnectionFlags& flags, const v1::GroupInfo& group);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_CONNECT_CONNECTION_H_
