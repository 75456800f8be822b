#ifndef TOWLINE_SERVER_ACCESS_CREDENTIALS_H_
#define TOWLINE_SERVER_ACCESS_CREDENTIALS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/access/access.h"
#include "server/access/tokens.h"

namespace towline {

// The folder of `serve --tls-auto`:
//
//   ca.key      The authority's key and certificate. It is the cluster's identity.
//   ca.pem      The certificate alone.
//   advertise   The last AccessOptions::advertise.
//   ROLE.join   A join file for each role that has a token.
//
// The coordinator's own key is never stored. Not thread-safe.
class CredentialsFolder {
 public:
  // Makes the authority if there is none. `listen` is the coordinator's "HOST:PORT".
  static absl::StatusOr<CredentialsFolder> Open(const AccessOptions& options,
                                                const std::string& listen);

  const TlsIdentity& identity() const { return identity_; }

  // The address for join files, of a coordinator that listens on `listen`.
  std::string AddressFor(const std::string& listen) const;

  // Brings the files up to date, with the last token of each role. Without any token, the join
  // files have none either.
  absl::Status Write(const std::string& address, const Tokens& tokens) const;

 private:
  CredentialsFolder() = default;

  absl::Status ReadAdvertised();
  std::string PathOf(const std::string& name) const;

  AccessOptions options_;
  std::vector<std::string> advertised_;  // "HOST" or "HOST:PORT".
  std::string authority_pem_;
  TlsIdentity identity_;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_ACCESS_CREDENTIALS_H_
