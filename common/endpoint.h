// How clients and workers find a coordinator, and who they say they are.

#ifndef TOWLINE_COMMON_ENDPOINT_H_
#define TOWLINE_COMMON_ENDPOINT_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace towline {

inline constexpr char kDefaultAddress[] = "127.0.0.1:7420";
inline constexpr char kDefaultNamespace[] = "default";

// Keys of call metadata.
inline constexpr char kAuthorizationKey[] = "authorization";
inline constexpr char kNamespaceKey[] = "towline-namespace";

// An empty field is taken from the environment, or else has its default.
struct Endpoint {
  // "HOST:PORT" or "unix:PATH", or several with commas between, which are tried in turn.
  // $TOWLINE_ADDRESS, or 127.0.0.1:7420.
  std::string address;

  // The token is the first of: `token`, the content of `token_file`, of $TOWLINE_TOKEN_FILE,
  // $TOWLINE_TOKEN, the content of DefaultTokenFile(), none. Files are read at every connection.
  std::string token;
  std::string token_file;

  // $TOWLINE_NAMESPACE, or "default".
  std::string name_space;
};

// Returns the variable's value, or "" if it is not set.
std::string GetEnv(const char* name);

// Returns `endpoint` with the environment and the defaults filled in, or INVALID_ARGUMENT.
absl::StatusOr<Endpoint> ResolveEndpoint(Endpoint endpoint);

absl::Status ValidateNamespace(absl::string_view name);

// Where `towline serve` puts its token unless told otherwise: towline/token in the user's
// configuration folder. Empty if the environment names none.
std::string DefaultTokenFile();

// Returns the token in a file, without a byte-order mark or the white space around it.
absl::StatusOr<std::string> ReadTokenFile(const std::string& path);

// Returns the token of a resolved endpoint, or "" if it has none.
absl::StatusOr<std::string> FindToken(const Endpoint& endpoint);

}  // namespace towline

#endif  // TOWLINE_COMMON_ENDPOINT_H_
