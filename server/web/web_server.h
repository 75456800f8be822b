#ifndef TOWLINE_SERVER_WEB_WEB_SERVER_H_
#define TOWLINE_SERVER_WEB_WEB_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace towline {

class Access;
class EngineView;

struct WebOptions {
  // "HOST:PORT", where port 0 picks a free one.
  std::string listen;

  // Allows a listener that other machines can reach, though its traffic is not encrypted.
  bool plaintext = false;
};

// A coordinator's health checks, metrics and dashboard, as docs/monitoring.md describes them. It
// has threads of its own, and changes nothing. Destroying it stops it.
class WebServer {
 public:
  // Speaks HTTPS if `access` has a certificate. Both references must outlive the result, and the
  // process must survive SIGPIPE. Fails with INVALID_ARGUMENT for a bad address, and with
  // FAILED_PRECONDITION for one that is taken.
  static absl::StatusOr<std::unique_ptr<WebServer>> Start(const WebOptions& options,
                                                          const Access& access, EngineView& engine);

  virtual ~WebServer() = default;

  // For people: the dashboard's URL, with the port that was picked, and how to get in.
  virtual std::string Invitation() const = 0;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_WEB_WEB_SERVER_H_
