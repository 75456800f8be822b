#include "server/access/credentials.h"

#include <glog/logging.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/endpoint.h"
#include "common/net/join_file.h"
#include "common/net/pem.h"
#include "common/status.h"
#include "server/access/authority.h"
#include "server/access/secret_file.h"

namespace towline {
namespace {

bool IsWildcard(const std::string& host) { return host == "0.0.0.0" || host == "::"; }

// Gives "HOST" the port of `listen`.
std::string WithPort(const std::string& address, const std::string& listen) {
  const bool has_port = absl::StrContains(address, ':') && !absl::EndsWith(address, "]");
  return has_port ? address : address + listen.substr(listen.rfind(':'));
}

}  // namespace

absl::StatusOr<CredentialsFolder> CredentialsFolder::Open(const AccessOptions& options,
                                                          const std::string& listen) {
  CredentialsFolder folder;
  folder.options_ = options;
  TOWLINE_RETURN_IF_ERROR(folder.ReadAdvertised());

  const std::string path = folder.PathOf("ca.key");
  TOWLINE_ASSIGN_OR_RETURN(std::string candidate, NewAuthority());
  TOWLINE_RETURN_IF_ERROR(EnsureSecretFile(path, [&candidate] { return candidate; }));
  TOWLINE_ASSIGN_OR_RETURN(const std::string pem, ReadSettingsFile(path, "authority"));
  TOWLINE_ASSIGN_OR_RETURN(const KeyPair authority, ParseKeyPair(pem, path, pem, path));
  folder.authority_pem_ = ToPem(authority.chain.front());

  // For browsers, Prometheus and other tools that know nothing of join files.
  std::vector<std::string> hosts = {"localhost", "127.0.0.1", "::1", HostName(), HostOf(listen)};
  for (const std::string& address : folder.advertised_) {
    hosts.push_back(HostOf(WithPort(address, listen)));
  }
  std::erase_if(hosts, IsWildcard);
  TOWLINE_ASSIGN_OR_RETURN(folder.identity_, Issue(authority, hosts));
  return folder;
}

absl::Status CredentialsFolder::ReadAdvertised() {
  absl::StatusOr<std::string> list = options_.advertise;
  if (list->empty()) list = ReadSettingsFile(PathOf("advertise"), "advertised address");
  if (absl::IsNotFound(list.status())) return absl::OkStatus();
  TOWLINE_RETURN_IF_ERROR(list.status());
  advertised_ = absl::StrSplit(*list, ',');
  for (std::string& address : advertised_) {
    absl::StripAsciiWhitespace(&address);
    const std::string whole = WithPort(address, kDefaultAddress);
    if (!ValidateAddresses(whole).ok() || IsUnixSocket(whole) || IsWildcard(HostOf(whole)) ||
        !std::ranges::all_of(whole, absl::ascii_isgraph)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "cannot advertise `", address, "`: give the HOST or HOST:PORT that others connect to"));
    }
  }
  return absl::OkStatus();
}

std::string CredentialsFolder::AddressFor(const std::string& listen) const {
  if (advertised_.empty()) {
    return IsWildcard(HostOf(listen)) ? WithPort(HostName(), listen) : listen;
  }
  return absl::StrJoin(advertised_, ",", [&listen](std::string* out, const std::string& address) {
    out->append(WithPort(address, listen));
  });
}

absl::Status CredentialsFolder::Write(const std::string& address, const Tokens& tokens) const {
  const auto write_join_file = [&](Role role, const std::string& path) {
    JoinFile join = {.address = address, .tls_name = kCoordinatorName, .roots_pem = authority_pem_};
    for (const Token& token : tokens) {
      if (token.role == role) join.token = token.secret;
    }
    if (!join.token.empty() || tokens.empty()) return ReplaceSecretFile(path, join.Format());
    unlink(path.c_str());
    return absl::OkStatus();
  };
  absl::Status status = ReplaceSecretFile(PathOf("ca.pem"), authority_pem_);
  if (!options_.advertise.empty()) {
    status.Update(ReplaceSecretFile(PathOf("advertise"), absl::StrJoin(advertised_, ",") + "\n"));
  }
  for (const Role role : kRoles) {
    status.Update(write_join_file(role, PathOf(absl::StrCat(RoleName(role), ".join"))));
  }
  // A mounted secret is not ours to keep up to date, and the coordinator needs none of these files.
  if (!status.ok() && access(options_.credentials_folder.c_str(), W_OK) != 0) {
    LOG(WARNING) << "the join files in " << options_.credentials_folder
                 << " are out of date, and it is read-only; `towline credentials` updates a copy";
    status = absl::OkStatus();
  }
  if (!options_.worker_join_file.empty()) {
    status.Update(write_join_file(Role::kWorker, options_.worker_join_file));
  }
  return status;
}

std::string CredentialsFolder::PathOf(const std::string& name) const {
  return absl::StrCat(options_.credentials_folder, "/", name);
}

}  // namespace towline
