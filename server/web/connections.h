#ifndef TOWLINE_SERVER_WEB_CONNECTIONS_H_
#define TOWLINE_SERVER_WEB_CONNECTIONS_H_

#include <event2/bufferevent.h>
#include <event2/event.h>
#include <openssl/ssl.h>

#include <chrono>
#include <cstddef>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "common/net/pem.h"
#include "server/access/access.h"

namespace towline::web {

// Makes the connections of an evhttp, with TLS or without, and bounds their number and age, which
// libevent 2.1 does not. Used only on the thread of the event loop.
class Connections {
 public:
  // At the limit, a new one displaces the one that has gone longest without a request. So idle
  // callers cannot lock a health check out.
  static constexpr size_t kMaxOpen = 256;

  // From the opening, or the last request, until the next request must be complete.
  static constexpr std::chrono::seconds kPatience{30};

  explicit Connections(const Access& access) : access_(access) {}
  Connections(const Connections&) = delete;
  Connections& operator=(const Connections&) = delete;

  // Destroy it after the evhttp, and before the event_base.
  ~Connections();

  // Takes up the current certificate, if there is one. It must succeed once before Open.
  absl::Status LoadCertificate();

  // For evhttp_set_bevcb.
  bufferevent* Open(event_base* base);

  void OnRequest(bufferevent* connection) { last_heard_.at(connection) = Clock::now(); }

  // Frees those that have ended, and ends those that are overdue. Call it every second.
  void Sweep();

  static bool HasClientCertificate(bufferevent* connection);

 private:
  using Clock = std::chrono::steady_clock;

  const Access& access_;
  std::shared_ptr<const TlsIdentity> identity_;
  OpenSslPtr<SSL_CTX, SSL_CTX_free> tls_;

  // It holds a reference to each, since evhttp does not say when it lets go of one.
  absl::flat_hash_map<bufferevent*, Clock::time_point> last_heard_;
};

}  // namespace towline::web

#endif  // TOWLINE_SERVER_WEB_CONNECTIONS_H_
