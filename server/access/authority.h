// The certificate authority of `serve --tls-auto`.

#ifndef TOWLINE_SERVER_ACCESS_AUTHORITY_H_
#define TOWLINE_SERVER_ACCESS_AUTHORITY_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/net/pem.h"
#include "server/access/access.h"

namespace towline {

// Every certificate that it issues has this name, and join files ask for no other. So trust holds
// at any address. That is safe because the authority signs nothing but its own coordinators.
inline constexpr char kCoordinatorName[] = "towline";

// Returns the key and the certificate of a new authority, as one PEM text.
absl::StatusOr<std::string> NewAuthority();

// Returns a new key, with a certificate for kCoordinatorName and `hosts`: names or IP addresses.
absl::StatusOr<TlsIdentity> Issue(const KeyPair& authority, const std::vector<std::string>& hosts);

}  // namespace towline

#endif  // TOWLINE_SERVER_ACCESS_AUTHORITY_H_
