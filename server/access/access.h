// Who may call the coordinator, and how it proves who it is.

#ifndef TOWLINE_SERVER_ACCESS_ACCESS_H_
#define TOWLINE_SERVER_ACCESS_ACCESS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace towline {

// What a token allows. Every role may look at everything. server/rpc/roles.cc has the table.
enum class Role : uint8_t { kReadOnly, kWorker, kClient, kAdmin };

// "read-only", "worker", "client" or "admin".
absl::string_view RoleName(Role role);

// Files are watched: a change takes effect within two seconds, and a broken file is logged and
// leaves things as they were.
struct AccessOptions {
  // The single token, of the role admin. It is made if it is missing.
  std::string token_file;

  // Lines of "ROLE TOKEN". If it is missing, it is made with a token of each role.
  std::string role_tokens_file;

  // PEM files. With `tls_client_ca`, a caller also needs a certificate that it has signed.
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;

  // Instead of `tls_cert` and `tls_key`: where an authority of the coordinator's own is made and
  // kept, with a join file for each role.
  std::string credentials_folder;

  // The address in join files: "HOST" or "HOST:PORT", or several with commas between. The folder
  // remembers it. Default: the listener, with this machine's name for 0.0.0.0.
  std::string advertise;

  // Where to keep a copy of the workers' join file, away from the other credentials.
  std::string worker_join_file;
};

// PEM text that has been checked.
struct TlsIdentity {
  std::string certificate_chain;
  std::string private_key;
  std::string client_ca;  // Empty unless callers need a certificate.
};

// Thread-safe.
class Access {
 public:
  // Reads the files, and makes those that are missing. `token` is one more of the role admin. With
  // no token from anywhere, everyone is an admin. `listen` is the coordinator's "HOST:PORT".
  static absl::StatusOr<std::unique_ptr<Access>> Open(const std::string& token,
                                                      const AccessOptions& options,
                                                      const std::string& listen);

  virtual ~Access() = default;

  // Takes the value of an `authorization` header, "Bearer TOKEN", or "" if there is none. Fails
  // with UNAUTHENTICATED. Neither its time nor its message tells anything about a token.
  virtual absl::StatusOr<Role> Authenticate(absl::string_view authorization) const = 0;

  // Always null without TLS. After a renewal it is another object, so ask for each new connection.
  virtual std::shared_ptr<const TlsIdentity> tls() const = 0;

  // Writes the join files, if there are to be any, for a coordinator that listens on `address`.
  // Returns the address that is in them.
  virtual absl::StatusOr<std::string> Advertise(const std::string& address) = 0;

  // Begins to watch the files. Until this object is destroyed, another thread calls
  // `on_tokens_changed` after each change of the tokens. Call it at most once.
  virtual void Watch(std::function<void()> on_tokens_changed) = 0;
};

// Refuses an address that is malformed, or that other machines can reach unless `may_be_remote`:
// which is so with TLS, or if the operator has asked for plaintext.
absl::Status CheckListener(absl::string_view address, bool may_be_remote);

}  // namespace towline

#endif  // TOWLINE_SERVER_ACCESS_ACCESS_H_
