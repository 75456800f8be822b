#include "server/web/connections.h"

#include <event2/bufferevent_ssl.h>
#include <glog/logging.h>
#include <openssl/err.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::web {
namespace {

using TlsContext = OpenSslPtr<SSL_CTX, SSL_CTX_free>;

// Of requests that a caller sends ahead. It is well above the size of one.
constexpr size_t kMaxUnreadBytes = 64 * kKiB;

absl::StatusOr<TlsContext> MakeTlsContext(const TlsIdentity& identity) {
  TOWLINE_ASSIGN_OR_RETURN(const KeyPair pair,
                           ParseKeyPair(identity.certificate_chain, "the certificate",
                                        identity.private_key, "the certificate's key"));
  TlsContext owner(CHECK_NOTNULL(SSL_CTX_new(TLS_server_method())));
  SSL_CTX* context = owner.get();
  // A resumed session would outlive a change of the client CA.
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  bool ok = SSL_CTX_set_num_tickets(context, 0) == 1 &&
            SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION) == 1 &&
            SSL_CTX_use_certificate(context, pair.chain[0].get()) == 1 &&
            SSL_CTX_use_PrivateKey(context, pair.key.get()) == 1;
  for (size_t i = 1; i < pair.chain.size(); ++i) {
    ok = ok && SSL_CTX_add1_chain_cert(context, pair.chain[i].get()) == 1;
  }
  if (!identity.client_ca.empty()) {
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<Certificate> authorities,
                             ParseCertificates(identity.client_ca, "the client CA"));
    for (const Certificate& authority : authorities) {
      ok = ok && X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get()) == 1 &&
           SSL_CTX_add_client_CA(context, authority.get()) == 1;
    }
    // A health check has no certificate, so it is the other routes that insist on one.
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  }
  if (ok) return owner;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return absl::InvalidArgumentError(
      absl::StrCat("HTTPS cannot use the certificate: ", absl::NullSafeStringView(reason)));
}

// bufferevent_free clears the callbacks.
bool HasEnded(bufferevent* connection) {
  bufferevent_event_cb on_event = nullptr;
  bufferevent_getcb(connection, nullptr, nullptr, &on_event, nullptr);
  return on_event == nullptr;
}

// Has evhttp end it, at once.
void TimeOut(bufferevent* connection) {
  bufferevent_trigger_event(connection, BEV_EVENT_READING | BEV_EVENT_TIMEOUT, /*options=*/0);
}

}  // namespace

Connections::~Connections() {
  for (const auto& [connection, time] : last_heard_) bufferevent_decref(connection);
}

absl::Status Connections::LoadCertificate() {
  std::shared_ptr<const TlsIdentity> identity = access_.tls();
  if (identity == identity_) return absl::OkStatus();
  identity_ = std::move(identity);
  TOWLINE_ASSIGN_OR_RETURN(tls_, MakeTlsContext(*identity_));
  return absl::OkStatus();
}

bufferevent* Connections::Open(event_base* base) {
  Sweep();
  if (last_heard_.size() >= kMaxOpen) {
    TimeOut(std::ranges::min_element(last_heard_, {}, [](const auto& entry) {
              return entry.second;
            })->first);
  }
  const absl::Status renewed = LoadCertificate();
  LOG_IF(WARNING, !renewed.ok()) << renewed.message() << "; it keeps the one before";

  // Given null, evhttp would make a connection of its own, without TLS.
  bufferevent* connection =
      CHECK_NOTNULL(tls_ == nullptr ? bufferevent_socket_new(base, /*fd=*/-1, BEV_OPT_CLOSE_ON_FREE)
                                    : bufferevent_openssl_socket_new(
                                          base, /*fd=*/-1, CHECK_NOTNULL(SSL_new(tls_.get())),
                                          BUFFEREVENT_SSL_ACCEPTING, BEV_OPT_CLOSE_ON_FREE));
  bufferevent_setwatermark(connection, EV_READ, /*lowmark=*/0, kMaxUnreadBytes);
  bufferevent_incref(connection);
  last_heard_[connection] = Clock::now();
  return connection;
}

void Connections::Sweep() {
  const Clock::time_point overdue = Clock::now() - kPatience;
  absl::erase_if(last_heard_, [overdue](const auto& entry) {
    const auto [connection, time] = entry;
    if (time < overdue) TimeOut(connection);
    if (!HasEnded(connection)) return false;
    bufferevent_decref(connection);
    return true;
  });
}

bool Connections::HasClientCertificate(bufferevent* connection) {
  const SSL* tls = bufferevent_openssl_get_ssl(connection);
  return tls != nullptr && SSL_get0_peer_certificate(tls) != nullptr &&
         SSL_get_verify_result(tls) == X509_V_OK;
}

}  // namespace towline::web
