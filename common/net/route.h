#ifndef TOWLINE_COMMON_NET_ROUTE_H_
#define TOWLINE_COMMON_NET_ROUTE_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "common/endpoint.h"

namespace towline {

// What an endpoint's files say at one moment: all that it takes to connect.
struct Route {
  // Reads and checks the files of a resolved endpoint.
  static absl::StatusOr<Route> Load(const Endpoint& endpoint);

  bool UsesTls(absl::string_view address) const {
    return !roots_pem.empty() && !IsUnixSocket(address);
  }

  // Whether the token must not go to `address`: nobody has named it, and others could read it on
  // the way. A host's name, but for "localhost", may stand for any machine.
  bool WithholdsToken(absl::string_view address) const;

  absl::Time load_time = absl::Now();

  std::string addresses;  // With commas between.
  std::string token;
  bool has_default_token = false;  // It is that of DefaultTokenFile().

  // All empty without TLS.
  std::string roots_pem;
  std::string roots_source;  // For messages: "the CA file ca.pem".
  std::string tls_name;
  std::string chain_pem;
  std::string key_pem;
};

}  // namespace towline

#endif  // TOWLINE_COMMON_NET_ROUTE_H_
