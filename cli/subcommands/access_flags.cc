// Also the subcommand `credentials`, which does a part of what these flags do.

#include "cli/subcommands/access_flags.h"

#include <unistd.h>

#include <filesystem>
#include <memory>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "common/endpoint.h"
#include "common/file.h"
#include "common/status.h"

namespace towline::cli {
namespace {

void DeclareAdvertise(Flags& flags, AccessOptions& access) {
  flags.Value("--advertise", "HOST[:PORT]", access.advertise,
              "The address in join files; with standbys, a list with commas");
}

std::string RoleTokensIn(const std::string& folder) { return folder + "/tokens"; }

bool ExistsOrCanBeMade(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  return access(path.c_str(), R_OK) == 0 ||
         (CreateFolder(folder).ok() && access(folder.c_str(), W_OK) == 0);
}

std::string DescribeJoinFiles(const std::string& folder, const std::string& address) {
  return absl::StrCat(
      "another machine reaches ", address, " with --join and a copy of ", folder,
      "/admin.join, or for one role, of client.join, worker.join or read-only.join");
}

class MakeCredentials final : public Subcommand {
 public:
  Help help() const override {
    return {"credentials", "Make a cluster's authority, tokens and join files", "DIR",
            "`serve --tls-auto` does this by itself. Use it to have the files first: for a secret\n"
            "of Kubernetes, or for standbys, which each get a copy. What is in DIR stays valid.\n\n"
            "Example:\n"
            "  towline credentials secrets --advertise head1,head2\n"
            "  towline serve --listen 0.0.0.0:7420 --tls-auto --credentials secrets\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("DIR", options_.credentials_folder, "The folder, made if missing");
    DeclareAdvertise(flags, options_);
  }

  absl::StatusOr<int> Run() override {
    constexpr char kListen[] = "0.0.0.0:7420";
    if (options_.credentials_folder.empty()) return absl::InvalidArgumentError("DIR is empty");
    options_.role_tokens_file = RoleTokensIn(options_.credentials_folder);
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Access> access,
                             Access::Open(/*token=*/"", options_, kListen));
    TOWLINE_ASSIGN_OR_RETURN(const std::string address, access->Advertise(kListen));
    Note(DescribeJoinFiles(options_.credentials_folder, address));
    return kExitOk;
  }

 private:
  AccessOptions options_;
};

}  // namespace

void AccessFlags::Declare(Flags& flags) {
  AccessOptions& access = options_.access;
  flags.Value("--token-file", "PATH", access.token_file,
              "The token, made if missing (~/.config/towline/token)");
  flags.Value("--role-tokens", "PATH", access.role_tokens_file,
              "Further tokens, as lines of `ROLE TOKEN`; made if missing");
  flags.Switch("--no-auth", auth_, "Let everyone in, with no token", false);
  flags.Switch("--tls-auto", tls_auto_, "Make a certificate, and join files for other machines");
  flags.Value("--credentials", "DIR", access.credentials_folder,
              "Where --tls-auto keeps them (DATA/credentials)");
  DeclareAdvertise(flags, access);
  flags.Value("--worker-join", "PATH", access.worker_join_file,
              "Keep a copy of the workers' join file here");
  flags.Value("--tls-cert", "PATH", access.tls_cert, "Or use this certificate, as PEM");
  flags.Value("--tls-key", "PATH", access.tls_key, "Its key");
  flags.Value("--tls-client-ca", "PATH", access.tls_client_ca,
              "Callers also need a certificate from these authorities");
  flags.Switch("--plaintext", options_.plaintext, "Let other machines connect, unencrypted");
}

absl::Status AccessFlags::Complete() {
  AccessOptions& access = options_.access;
  if (options_.plaintext && (tls_auto_ || !access.tls_cert.empty())) {
    return absl::InvalidArgumentError("give --plaintext or TLS, not both");
  }
  TOWLINE_RETURN_IF_ERROR(ChooseCredentialsFolder());
  if (!auth_) {
    if (access.token_file.empty() && access.role_tokens_file.empty()) return absl::OkStatus();
    return absl::InvalidArgumentError("give --token-file and --role-tokens or --no-auth, not both");
  }
  if (tls_auto_ && access.role_tokens_file.empty()) {
    access.role_tokens_file = RoleTokensIn(access.credentials_folder);
  }
  return ChooseSingleToken();
}

absl::Status AccessFlags::ChooseCredentialsFolder() {
  std::string& folder = options_.access.credentials_folder;
  if (tls_auto_ != folder.empty()) return absl::OkStatus();
  if (!tls_auto_) return absl::InvalidArgumentError("--credentials needs --tls-auto");
  if (options_.data_folder.empty()) {
    return absl::InvalidArgumentError(
        "with --store, --tls-auto needs --credentials DIR; give each standby a copy of that "
        "folder");
  }
  folder = options_.data_folder + "/credentials";
  return absl::OkStatus();
}

// Looks where clients do, in the same order.
absl::Status AccessFlags::ChooseSingleToken() {
  std::string& path = options_.access.token_file;
  if (path.empty()) path = GetEnv("TOWLINE_TOKEN_FILE");
  if (!path.empty()) return absl::OkStatus();
  if (const std::string token = GetEnv("TOWLINE_TOKEN"); !token.empty()) {
    TOWLINE_ASSIGN_OR_RETURN(options_.token, CleanToken(token, "$TOWLINE_TOKEN"));
    return absl::OkStatus();
  }
  path = DefaultTokenFile();
  if (options_.access.role_tokens_file.empty()) {
    if (path.empty())
      return absl::InvalidArgumentError("$HOME is not set, so give --token-file PATH");
  } else if (!path.empty() && !ExistsOrCanBeMade(path)) {
    path.clear();  // A container may have no home to write to, and the other tokens will do.
  }
  return absl::OkStatus();
}

std::string AccessFlags::DescribeTokens() const {
  const AccessOptions& access = options_.access;
  std::vector<std::string> places;
  if (!options_.token.empty()) places.emplace_back("token from $TOWLINE_TOKEN");
  if (!access.token_file.empty()) places.push_back("token in " + access.token_file);
  if (!access.role_tokens_file.empty()) places.push_back("roles in " + access.role_tokens_file);
  return places.empty() ? "no token needed" : absl::StrJoin(places, ", ");
}

void AccessFlags::Explain(const Server& server) const {
  if (tls_auto_) {
    Note(DescribeJoinFiles(options_.access.credentials_folder, server.advertised_address()));
  }
  if (!auth_ && options_.access.tls_client_ca.empty() &&
      !CheckListener(options_.listen, /*may_be_remote=*/false).ok()) {
    Note("with --no-auth, whoever can reach this port can run anything on the workers");
  }
}

std::unique_ptr<Subcommand> CredentialsSubcommand() { return std::make_unique<MakeCredentials>(); }

}  // namespace towline::cli
