#ifndef TOWLINE_COMMON_NET_JOIN_FILE_H_
#define TOWLINE_COMMON_NET_JOIN_FILE_H_

#include <string>

#include "absl/status/statusor.h"

namespace towline {

// All that a machine needs to reach a coordinator. The file has lines of "NAME: VALUE", then the
// authorities to trust as PEM, so that other tools can take it for a file of certificates.
struct JoinFile {
  // Errors never quote the file. One that says nothing of trust is refused, so that a file which
  // was cut short cannot send its token unencrypted.
  static absl::StatusOr<JoinFile> Read(const std::string& path);

  std::string Format() const;

  // Any of these can be empty.
  std::string address;
  std::string token;
  std::string tls_name;

  // Empty if the file says "tls-ca: system".
  std::string roots_pem;
};

}  // namespace towline

#endif  // TOWLINE_COMMON_NET_JOIN_FILE_H_
