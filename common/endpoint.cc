#include "common/endpoint.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/decoder.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline {
namespace {

constexpr size_t kMaxTokenBytes = 4 * kKiB;
constexpr size_t kMaxSettingsBytes = kMiB;

// python/towline/executor/embedded.py has the same list.
constexpr std::array kSecretVariables = {"TOWLINE_TOKEN", "TOWLINE_TOKEN_FILE", "TOWLINE_JOIN",
                                         "TOWLINE_STORE", "TOWLINE_TLS_CERT",   "TOWLINE_TLS_KEY"};

absl::Status ValidateAddress(absl::string_view address) {
  if (IsUnixSocket(address) && address != "unix:") return absl::OkStatus();
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == absl::string_view::npos || colon == 0 || absl::StrContains(address, '/') ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port == 0 || port > UINT16_MAX) {
    return absl::InvalidArgumentError(
        absl::StrCat("the address `", address, "` is neither HOST:PORT nor unix:PATH"));
  }
  return absl::OkStatus();
}

bool AreUnixSockets(absl::string_view addresses) {
  return absl::c_all_of(absl::StrSplit(addresses, ','), [](absl::string_view address) {
    return IsUnixSocket(absl::StripAsciiWhitespace(address));
  });
}

void FillFromVariable(std::string& setting, const char* variable) {
  if (setting.empty()) setting = GetEnv(variable);
}

void FillFromEnvironment(Endpoint& endpoint) {
  const bool joins = !endpoint.join.empty();
  FillFromVariable(endpoint.name_space, "TOWLINE_NAMESPACE");
  if (!joins) FillFromVariable(endpoint.address, "TOWLINE_ADDRESS");
  if (!joins && endpoint.token.empty() && endpoint.token_file.empty()) {
    endpoint.token_file = GetEnv("TOWLINE_TOKEN_FILE");
    if (endpoint.token_file.empty()) endpoint.token = GetEnv("TOWLINE_TOKEN");
  }
  // So an embedded coordinator works whatever cluster the environment names.
  if (AreUnixSockets(endpoint.address)) return;
  FillFromVariable(endpoint.tls_cert, "TOWLINE_TLS_CERT");
  FillFromVariable(endpoint.tls_key, "TOWLINE_TLS_KEY");
  if (joins) return;
  FillFromVariable(endpoint.join, "TOWLINE_JOIN");
  FillFromVariable(endpoint.tls_ca, "TOWLINE_TLS_CA");
  FillFromVariable(endpoint.tls_name, "TOWLINE_TLS_NAME");
}

absl::Status ValidateTls(const Endpoint& endpoint) {
  if (endpoint.tls_cert.empty() != endpoint.tls_key.empty()) {
    return absl::InvalidArgumentError("give both --tls-cert and --tls-key, or neither");
  }
  if (endpoint.tls_ca.empty() && endpoint.join.empty() &&
      !(endpoint.tls_cert.empty() && endpoint.tls_name.empty())) {
    return absl::InvalidArgumentError(
        "--tls-cert and --tls-name need --tls-ca FILE, --tls-ca system or --join FILE");
  }
  // Messages name the file, so they would show the token.
  if (absl::StrContains(endpoint.join, "-----BEGIN") ||
      absl::StrContains(endpoint.tls_key, "-----BEGIN")) {
    return absl::InvalidArgumentError("--join and --tls-key take a file's path, not its content");
  }
  return absl::OkStatus();
}

// The other process may change its folder before it connects again.
std::string AbsolutePath(const std::string& path) {
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(path, error);
  return path.empty() || error ? path : absolute.string();
}

}  // namespace

std::string GetEnv(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any.
  return value == nullptr ? "" : value;
}

absl::StatusOr<Endpoint> ResolveEndpoint(Endpoint endpoint) {
  FillFromEnvironment(endpoint);
  if (endpoint.address.empty() && endpoint.join.empty()) endpoint.address = kDefaultAddress;
  if (!endpoint.address.empty()) TOWLINE_RETURN_IF_ERROR(ValidateAddresses(endpoint.address));
  if (endpoint.name_space.empty()) endpoint.name_space = kDefaultNamespace;
  TOWLINE_RETURN_IF_ERROR(ValidateNamespace(endpoint.name_space));
  TOWLINE_RETURN_IF_ERROR(ValidateTls(endpoint));
  return endpoint;
}

std::map<std::string, std::string> EndpointVariables(const Endpoint& endpoint) {
  const std::string& ca = endpoint.tls_ca;
  return {
      {"TOWLINE_ADDRESS", endpoint.address},
      {"TOWLINE_TOKEN", endpoint.token},
      {"TOWLINE_TOKEN_FILE", endpoint.token.empty() ? AbsolutePath(endpoint.token_file) : ""},
      {"TOWLINE_NAMESPACE", endpoint.name_space},
      {"TOWLINE_JOIN", AbsolutePath(endpoint.join)},
      {"TOWLINE_TLS_CA", ca == kSystemRoots ? ca : AbsolutePath(ca)},
      {"TOWLINE_TLS_NAME", endpoint.tls_name},
      {"TOWLINE_TLS_CERT", AbsolutePath(endpoint.tls_cert)},
      {"TOWLINE_TLS_KEY", AbsolutePath(endpoint.tls_key)},
  };
}

bool IsSecretVariable(absl::string_view entry) {
  return absl::c_linear_search(kSecretVariables, entry.substr(0, entry.find('=')));
}

absl::Status ValidateAddresses(absl::string_view addresses) {
  for (const absl::string_view address : absl::StrSplit(addresses, ',')) {
    TOWLINE_RETURN_IF_ERROR(ValidateAddress(absl::StripAsciiWhitespace(address)));
  }
  return absl::OkStatus();
}

absl::Status ValidateNamespace(absl::string_view name) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  };
  if (name.empty() || name.size() > kMaxNamespaceBytes || !absl::c_all_of(name, allowed)) {
    return absl::InvalidArgumentError(absl::StrCat("a namespace is 1 to ", kMaxNamespaceBytes,
                                                   " letters, digits, dots, dashes, underscores"));
  }
  return absl::OkStatus();
}

bool IsUnixSocket(absl::string_view address) { return absl::StartsWith(address, "unix:"); }

bool IsLoopback(const std::string& host) {
  in_addr v4{};
  in6_addr v6{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24U == IN_LOOPBACKNET;
  if (inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return host == "localhost";
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  return gethostname(name.data(), HOST_NAME_MAX) == 0 ? name.data() : "localhost";
}

std::string HostOf(absl::string_view address) {
  const absl::string_view host = address.substr(0, address.rfind(':'));
  return std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
}

std::string DefaultTokenFile() {
  if (const std::string config = GetEnv("XDG_CONFIG_HOME"); !config.empty()) {
    return config + "/towline/token";
  }
  const std::string home = GetEnv("HOME");
  return home.empty() ? "" : home + "/.config/towline/token";
}

absl::StatusOr<std::string> ReadSettingsFile(const std::string& path, absl::string_view what) {
  // Opening a named pipe would otherwise wait for a writer.
  const absl::StatusOr<FileDescriptor> file = OpenFile(path, O_RDONLY | O_NONBLOCK);
  if (!file.ok()) return WithContext(file.status(), what);
  const std::string source = absl::StrCat("the ", what, " ", path);
  struct stat info = {};
  if (fstat(file->get(), &info) != 0) return SystemError(errno, source);
  const auto size = static_cast<size_t>(info.st_size);
  if (!S_ISREG(info.st_mode) || size > kMaxSettingsBytes) {
    return absl::InvalidArgumentError(absl::StrCat(source, " is not a file of at most 1 MiB"));
  }
  absl::StatusOr<std::string> text = ReadAt(file->get(), 0, size);
  if (text.ok()) text = DecodeIfUtf16(*std::move(text));
  if (!text.ok()) return WithContext(text.status(), source);

  absl::StrReplaceAll({{kUtf8Mark, ""}, {"\r\n", "\n"}, {"\r", "\n"}}, &*text);
  std::string lines;
  for (const absl::string_view line : absl::StrSplit(absl::StripSuffix(*text, "\n"), '\n')) {
    absl::StrAppend(&lines, absl::StripAsciiWhitespace(line), "\n");
  }
  return lines;
}

// gRPC aborts on metadata that is not printable ASCII, so nothing else may get that far.
absl::StatusOr<std::string> CleanToken(absl::string_view text, absl::string_view source) {
  const absl::string_view token = absl::StripAsciiWhitespace(absl::StripPrefix(text, kUtf8Mark));
  if (token.empty() || token.size() > kMaxTokenBytes ||
      !absl::c_all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(absl::StrCat(source, " must hold one token: 1 to ",
                                                   kMaxTokenBytes, " ASCII characters, no spaces"));
  }
  return std::string(token);
}

absl::StatusOr<std::string> ReadTokenFile(const std::string& path) {
  TOWLINE_ASSIGN_OR_RETURN(const std::string text, ReadSettingsFile(path, "token file"));
  return CleanToken(text, absl::StrCat("the token file ", path));
}

absl::StatusOr<std::string> FindToken(const Endpoint& endpoint) {
  if (!endpoint.token.empty()) return CleanToken(endpoint.token, "the token setting");
  if (!endpoint.token_file.empty()) return ReadTokenFile(endpoint.token_file);
  if (!endpoint.join.empty()) return "";
  absl::StatusOr<std::string> token = ReadTokenFile(DefaultTokenFile());
  if (absl::IsNotFound(token.status()) || absl::IsPermissionDenied(token.status())) return "";
  return token;
}

}  // namespace towline
