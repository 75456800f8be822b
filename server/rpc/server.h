#ifndef TOWLINE_SERVER_RPC_SERVER_H_
#define TOWLINE_SERVER_RPC_SERVER_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/endpoint.h"
#include "server/access/access.h"
#include "server/core/options.h"

namespace towline {

class EngineView;

struct ServerOptions {
  // "HOST:PORT", where port 0 picks a free one, or "unix:PATH".
  std::string listen = kDefaultAddress;

  // Allows a listener that other machines can reach, though it has no TLS.
  bool plaintext = false;

  // Where the state lives. It is created if it is missing.
  std::string data_folder;

  // Instead of `data_folder`: a "postgresql://" URL. While another coordinator is active on that
  // database, this one listens as its standby, refuses calls with UNAVAILABLE, and waits to take
  // over.
  std::string store_url;

  // With false, commits do not wait for the disk: for a folder that dies with the process.
  bool sync = true;

  // For how long this coordinator can be silent before another may take its place, if not 4 s.
  std::optional<absl::Duration> lease;

  // Whether to take the data folder from an owner on another machine that has gone silent.
  bool take_over = true;

  // Called once, on a thread of the server, if the data folder is taken over or removed, which is
  // final. It should have the server destroyed; until then, calls get UNAVAILABLE and may turn to a
  // successor. Without it they get FAILED_PRECONDITION, so that nobody waits for this server.
  std::function<void(const absl::Status& cause)> on_deposed;

  // Delete the groups that have a damaged record, instead of refusing to start.
  bool drop_damaged = false;

  // A bearer token that allows everything. With none here or in `access`, everyone is let in.
  std::string token;
  AccessOptions access;

  core::Options limits;

  // Open calls and workers, past which a call gets RESOURCE_EXHAUSTED.
  size_t max_streams = 20'000;
};

// A running coordinator. Destroying it stops it: open calls end with UNAVAILABLE.
class Server {
 public:
  // Opens the store, recovers its state and listens. Fails with FAILED_PRECONDITION if another
  // coordinator is using the folder, its format is newer than this program, or the address is
  // taken, and with DATA_LOSS if a record is damaged. Each message says what to do.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);

  virtual ~Server() = default;

  // What to connect to: `listen`, with the port that was picked.
  virtual const std::string& address() const = 0;

  // The address in the join files, or else `address`.
  virtual const std::string& advertised_address() const = 0;

  // Checks tokens and has the certificate, for another listener of this coordinator. Thread-safe.
  virtual const Access& access() const = 0;

  // Reads its state, for metrics and the dashboard. See engine_view.h.
  virtual EngineView& view() = 0;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_RPC_SERVER_H_
