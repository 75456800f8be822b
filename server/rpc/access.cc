#include "server/rpc/access.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <openssl/crypto.h>
#include <sys/random.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/endpoint.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"
#include "server/rpc/server.h"

namespace towline {
namespace {

constexpr size_t kTokenBytes = 32;

bool IsLoopback(absl::string_view host) {
  const std::string bare(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  in_addr v4{};
  in6_addr v6{};
  if (inet_pton(AF_INET, bare.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24U == IN_LOOPBACKNET;
  if (inet_pton(AF_INET6, bare.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return host == "localhost";
}

// The file appears whole or not at all, and of two coordinators that start together one wins.
absl::Status CreateTokenFile(const std::string& path) {
  std::string secret(kTokenBytes, '\0');
  if (getentropy(secret.data(), secret.size()) != 0) return SystemError(errno, "no randomness");
  TOWLINE_RETURN_IF_ERROR(CreateFolder(std::filesystem::path(path).parent_path()));
  const std::string draft = absl::StrCat(path, ".", RandomId());
  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor file, OpenFile(draft, O_WRONLY | O_CREAT | O_EXCL));
  const absl::Cleanup remove_draft = [&draft] { unlink(draft.c_str()); };
  TOWLINE_RETURN_IF_ERROR(WriteAll(file.get(), absl::BytesToHexString(secret) + "\n"));
  TOWLINE_RETURN_IF_ERROR(SyncPath(draft));
  if (link(draft.c_str(), path.c_str()) != 0 && errno != EEXIST) return SystemError(errno, "link");
  return absl::OkStatus();
}

}  // namespace

absl::Status Authenticate(absl::string_view authorization, const std::string& token) {
  if (token.empty()) return absl::OkStatus();
  constexpr absl::string_view kScheme = "Bearer ";
  const bool has_token = absl::StartsWithIgnoreCase(authorization, kScheme);
  const absl::string_view given =
      has_token ? absl::StripAsciiWhitespace(authorization.substr(kScheme.size())) : "";
  if (given.size() == token.size() &&
      CRYPTO_memcmp(given.data(), token.data(), token.size()) == 0) {
    return absl::OkStatus();
  }
  return absl::UnauthenticatedError(absl::StrCat(
      has_token ? "the token is wrong" : "a token is required",
      "; pass the coordinator's token file with --token-file or TOWLINE_TOKEN_FILE, or send the "
      "metadata `authorization: Bearer TOKEN`"));
}

absl::Status CheckListener(absl::string_view address, bool plaintext) {
  if (absl::StartsWith(address, "unix:")) return absl::OkStatus();
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == absl::string_view::npos || colon == 0 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port > UINT16_MAX) {
    return absl::InvalidArgumentError(
        absl::StrCat("the address `", address, "` is neither HOST:PORT nor unix:PATH"));
  }
  if (plaintext || IsLoopback(address.substr(0, colon))) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "other machines can reach ", address, ", and the token and all data would cross the network ",
      "unencrypted; pass --plaintext if you trust that network"));
}

absl::StatusOr<std::string> EnsureTokenFile(const std::string& path) {
  if (path.empty())
    return absl::InvalidArgumentError("no token file is named, and HOME is not set");
  absl::StatusOr<std::string> token = ReadTokenFile(path);
  if (!absl::IsNotFound(token.status())) return token;
  TOWLINE_RETURN_IF_ERROR(
      WithContext(CreateTokenFile(path), absl::StrCat("cannot create the token file ", path)));
  return ReadTokenFile(path);
}

}  // namespace towline
