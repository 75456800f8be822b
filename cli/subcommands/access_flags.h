#ifndef TOWLINE_CLI_SUBCOMMANDS_ACCESS_FLAGS_H_
#define TOWLINE_CLI_SUBCOMMANDS_ACCESS_FLAGS_H_

#include <string>

#include "absl/status/status.h"
#include "cli/shell/flags.h"
#include "server/rpc/server.h"

namespace towline::cli {

// The flags of `serve` that are about tokens and TLS.
class AccessFlags {
 public:
  // `options` must outlive this object.
  explicit AccessFlags(ServerOptions& options) : options_(options) {}

  void Declare(Flags& flags);

  // Fills in the defaults. Call it once the data folder or the store is chosen.
  absl::Status Complete();

  // Tells the operator how other machines join, and warns of a door that is open to all.
  void Explain(const Server& server) const;

  // "token in PATH", say.
  std::string DescribeTokens() const;

 private:
  absl::Status ChooseCredentialsFolder();
  absl::Status ChooseSingleToken();

  ServerOptions& options_;
  bool auth_ = true;
  bool tls_auto_ = false;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_SUBCOMMANDS_ACCESS_FLAGS_H_
