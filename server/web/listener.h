#ifndef TOWLINE_SERVER_WEB_LISTENER_H_
#define TOWLINE_SERVER_WEB_LISTENER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "server/access/access.h"
#include "server/web/http.h"

namespace towline::web {

// libevent's HTTP server on a thread of its own, and two more threads for answers that take time.
// It takes only GET and HEAD, with up to 16 KiB of headers. Destroying it waits for running jobs.
class Listener {
 public:
  using Job = std::function<Response()>;

  // Called on the server's thread, so it must not wait: it leaves that to a job.
  using Handler = std::function<std::variant<Response, Job>(Request)>;

  // `access` has the certificate, if there is one, and must outlive the result.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(const std::string& host, uint16_t port,
                                                         const Access& access, Handler handler);

  virtual ~Listener() = default;

  virtual uint16_t port() const = 0;
};

}  // namespace towline::web

#endif  // TOWLINE_SERVER_WEB_LISTENER_H_
