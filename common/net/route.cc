#include "common/net/route.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <unistd.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "common/net/join_file.h"
#include "common/net/pem.h"
#include "common/status.h"

namespace towline {
namespace {

// Connecting to the address that stands for every interface reaches this machine, too.
bool IsThisMachine(const std::string& host) {
  if (IsLoopback(host) || host == "0.0.0.0") return true;
  in6_addr v6{};
  return inet_pton(AF_INET6, host.c_str(), &v6) == 1 && IN6_IS_ADDR_UNSPECIFIED(&v6);
}

// Where OpenSSL's variable points, or else where the Debian, Red Hat, SUSE or Alpine family has it.
absl::StatusOr<std::string> SystemRootsFile() {
  if (std::string named = GetEnv("SSL_CERT_FILE"); !named.empty()) return named;
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return absl::NotFoundError(
      "this system has no file of trusted authorities; install ca-certificates, or give --tls-ca "
      "FILE");
}

absl::Status LoadRoots(const Endpoint& endpoint, const JoinFile& join, Route& route) {
  if (endpoint.tls_ca.empty() && !join.roots_pem.empty()) {
    route.roots_pem = join.roots_pem;
    route.roots_source = "the join file " + endpoint.join;
  } else {
    std::string path = endpoint.tls_ca;
    if (path.empty() || path == kSystemRoots) {
      TOWLINE_ASSIGN_OR_RETURN(path, SystemRootsFile());
    }
    TOWLINE_ASSIGN_OR_RETURN(route.roots_pem, ReadSettingsFile(path, "CA file"));
    route.roots_source = "the CA file " + path;
  }
  return ParseCertificates(route.roots_pem, route.roots_source).status();
}

absl::Status LoadClientCertificate(const Endpoint& endpoint, Route& route) {
  TOWLINE_ASSIGN_OR_RETURN(route.chain_pem, ReadSettingsFile(endpoint.tls_cert, "certificate"));
  TOWLINE_ASSIGN_OR_RETURN(route.key_pem, ReadSettingsFile(endpoint.tls_key, "key"));
  return ParseKeyPair(route.chain_pem, "the certificate " + endpoint.tls_cert, route.key_pem,
                      "the key " + endpoint.tls_key)
      .status();
}

}  // namespace

absl::StatusOr<Route> Route::Load(const Endpoint& endpoint) {
  JoinFile join;
  if (!endpoint.join.empty()) {
    TOWLINE_ASSIGN_OR_RETURN(join, JoinFile::Read(endpoint.join));
  }
  Route route;
  route.addresses = endpoint.address.empty() ? join.address : endpoint.address;
  if (route.addresses.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the join file ", endpoint.join, " has no address, so give --address"));
  }
  TOWLINE_ASSIGN_OR_RETURN(route.token, FindToken(endpoint));
  route.has_default_token =
      !route.token.empty() && endpoint.token.empty() && endpoint.token_file.empty();
  if (route.token.empty()) route.token = join.token;
  if (endpoint.tls_ca.empty() && endpoint.join.empty()) return route;

  route.tls_name = endpoint.tls_name.empty() ? join.tls_name : endpoint.tls_name;
  TOWLINE_RETURN_IF_ERROR(LoadRoots(endpoint, join, route));
  if (!endpoint.tls_cert.empty()) TOWLINE_RETURN_IF_ERROR(LoadClientCertificate(endpoint, route));
  return route;
}

bool Route::WithholdsToken(absl::string_view address) const {
  return has_default_token && !UsesTls(address) && !IsUnixSocket(address) &&
         !IsThisMachine(HostOf(address));
}

}  // namespace towline
