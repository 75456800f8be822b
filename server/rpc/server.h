#ifndef TOWLINE_SERVER_RPC_SERVER_H_
#define TOWLINE_SERVER_RPC_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/access/access.h"
#include "server/engine/server_options.h"

namespace towline {

class EngineView;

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
