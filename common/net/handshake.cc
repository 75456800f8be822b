#include "common/net/handshake.h"

#include <glog/logging.h>
#include <netdb.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/net/pem.h"

namespace towline {
namespace {

constexpr absl::Duration kProbeTimeout = absl::Seconds(2);

// One connection. OpenSSL works on memory, since its own writes to a socket can raise SIGPIPE.
class Probe {
 public:
  Probe(const Route& route, const std::string& name) {
    Trust(route);
    const auto on_request = [](SSL* /*ssl*/, void* asked) {
      *static_cast<bool*>(asked) = true;
      return 1;
    };
    SSL_CTX_set_cert_cb(context_.get(), on_request, &asked_for_certificate_);
    ssl_.reset(SSL_new(context_.get()));
    SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    constexpr std::array<unsigned char, 3> kHttp2 = {2, 'h', '2'};
    SSL_set_alpn_protos(ssl_.get(), kHttp2.data(), kHttp2.size());
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl_.get()), name.c_str()) != 1) {
      SSL_set1_host(ssl_.get(), name.c_str());
      SSL_set_tlsext_host_name(ssl_.get(), name.c_str());
    }
  }

  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;
  ~Probe() { ERR_clear_error(); }

  // Returns whether the peer ends the handshake and begins to speak HTTP/2.
  bool Run(const std::string& address) {
    char byte = 0;
    return Dial(address) && Drive([this] { return SSL_connect(ssl_.get()); }) &&
           Drive([&] { return SSL_read(ssl_.get(), &byte, 1); });
  }

  int64_t verdict() const { return SSL_get_verify_result(ssl_.get()); }
  bool asked_for_certificate() const { return asked_for_certificate_; }
  bool heard_plaintext() const { return heard_plaintext_; }
  bool timed_out() const { return absl::Now() >= deadline_; }

 private:
  // A route without TLS trusts nobody, so any certificate ends its handshake.
  void Trust(const Route& route) {
    SSL_CTX* context = context_.get();
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
    if (const auto roots = ParseCertificates(route.roots_pem, ""); roots.ok()) {
      for (const Certificate& root : *roots) {
        X509_STORE_add_cert(SSL_CTX_get_cert_store(context), root.get());
      }
    }
    if (const auto own = ParseKeyPair(route.chain_pem, "", route.key_pem, ""); own.ok()) {
      SSL_CTX_use_certificate(context, own->chain.front().get());
      SSL_CTX_use_PrivateKey(context, own->key.get());
      for (size_t i = 1; i < own->chain.size(); ++i) {
        SSL_CTX_add1_chain_cert(context, own->chain[i].get());
      }
    }
  }

  bool Await(int16_t event) const {
    pollfd wanted = {.fd = socket_.get(), .events = event};
    int ready = 0;
    while (!timed_out() && ready <= 0) {
      const int64_t left_ms = absl::ToInt64Milliseconds(deadline_ - absl::Now());
      ready = poll(&wanted, 1, static_cast<int>(std::max<int64_t>(left_ms, 1)));
    }
    return ready > 0;
  }

  bool Dial(const std::string& address) {
    const addrinfo hints = {.ai_socktype = SOCK_STREAM};
    const std::string port = address.substr(address.rfind(':') + 1);
    addrinfo* first = nullptr;
    if (getaddrinfo(HostOf(address).c_str(), port.c_str(), &hints, &first) != 0) return false;
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
    for (const addrinfo* to = first; to != nullptr; to = to->ai_next) {
      socket_ =
          FileDescriptor(socket(to->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
      const auto connected = [&] {
        return connect(socket_.get(), to->ai_addr, to->ai_addrlen) == 0 || errno == EISCONN;
      };
      if (connected() || (errno == EINPROGRESS && Await(POLLOUT) && connected())) return true;
    }
    return false;
  }

  // Carries bytes to and fro until `step` succeeds or fails.
  bool Drive(absl::FunctionRef<int()> step) {
    std::vector<char> bytes(64 * kKiB);
    while (true) {
      ERR_clear_error();
      const int result = step();
      const int written =
          BIO_read(SSL_get_wbio(ssl_.get()), bytes.data(), static_cast<int>(bytes.size()));
      if (written > 0) send(socket_.get(), bytes.data(), written, MSG_NOSIGNAL);
      if (result > 0) return true;
      if (SSL_get_error(ssl_.get(), result) != SSL_ERROR_WANT_READ || !Await(POLLIN)) return false;
      const ssize_t got = recv(socket_.get(), bytes.data(), bytes.size(), 0);
      if (got <= 0) return false;
      if (!std::exchange(heard_, true)) {
        heard_plaintext_ = bytes[0] != SSL3_RT_HANDSHAKE && bytes[0] != SSL3_RT_ALERT;
      }
      BIO_write(SSL_get_rbio(ssl_.get()), bytes.data(), static_cast<int>(got));
    }
  }

  const absl::Time deadline_ = absl::Now() + kProbeTimeout;
  const OpenSslPtr<SSL_CTX, SSL_CTX_free> context_{SSL_CTX_new(TLS_client_method())};
  OpenSslPtr<SSL, SSL_free> ssl_;
  FileDescriptor socket_;
  bool asked_for_certificate_ = false;
  bool heard_ = false;
  bool heard_plaintext_ = false;
};

std::string ExplainVerdict(int64_t verdict, const Route& route, const std::string& name) {
  switch (verdict) {
    case X509_V_ERR_CERT_HAS_EXPIRED:
      return "its certificate, or its authority's, has expired; renew it, or check this clock";
    case X509_V_ERR_CERT_NOT_YET_VALID:
      return "its certificate is not valid yet; check this machine's clock";
    case X509_V_ERR_HOSTNAME_MISMATCH:
    case X509_V_ERR_IP_ADDRESS_MISMATCH:
      return absl::StrCat("its certificate is not for the name `", name,
                          "`; use a name that it has, as the address or with --tls-name");
    default:
      return absl::StrCat("its certificate is not signed by an authority in ", route.roots_source,
                          " (", X509_verify_cert_error_string(verdict), ")");
  }
}

}  // namespace

std::string ExplainHandshake(const Route& route, const std::string& address) {
  const std::string name = route.tls_name.empty() ? HostOf(address) : route.tls_name;
  Probe probe(route, name);
  if (probe.Run(address)) return "";
  if (!route.UsesTls(address)) {
    return probe.verdict() == X509_V_OK ? "" : "it speaks TLS; give --join FILE or --tls-ca FILE";
  }
  if (probe.verdict() != X509_V_OK) return ExplainVerdict(probe.verdict(), route, name);
  if (probe.heard_plaintext()) {
    return "it does not speak TLS; start it with --tls-auto or --tls-cert, or connect without "
           "--join and --tls-ca";
  }
  if (!probe.asked_for_certificate() || probe.timed_out()) return "";
  return route.chain_pem.empty()
             ? "it wants a client certificate; give --tls-cert and --tls-key"
             : "it refuses the client certificate, which its --tls-client-ca must have signed";
}

}  // namespace towline
