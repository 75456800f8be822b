#include "common/endpoint.h"

#include <fcntl.h>

#include <cstdint>
#include <cstdlib>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline {
namespace {

constexpr size_t kMaxTokenBytes = 4 * kKiB;

// gRPC aborts on metadata that is not printable ASCII, so nothing else may get that far.
absl::StatusOr<std::string> CleanToken(absl::string_view text, absl::string_view source) {
  const absl::string_view token =
      absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  if (token.empty() || token.size() > kMaxTokenBytes ||
      !absl::c_all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(absl::StrCat(source, " must hold one token: 1 to ",
                                                   kMaxTokenBytes, " ASCII characters, no spaces"));
  }
  return std::string(token);
}

absl::Status ValidateAddress(absl::string_view address) {
  if (absl::StartsWith(address, "unix:") && address != "unix:") return absl::OkStatus();
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == absl::string_view::npos || colon == 0 || absl::StrContains(address, '/') ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port == 0 || port > UINT16_MAX) {
    return absl::InvalidArgumentError(
        absl::StrCat("the address `", address, "` is neither HOST:PORT nor unix:PATH"));
  }
  return absl::OkStatus();
}

}  // namespace

std::string GetEnv(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any.
  return value == nullptr ? "" : value;
}

absl::StatusOr<Endpoint> ResolveEndpoint(Endpoint endpoint) {
  if (endpoint.address.empty()) endpoint.address = GetEnv("TOWLINE_ADDRESS");
  if (endpoint.address.empty()) endpoint.address = kDefaultAddress;
  for (const absl::string_view address : absl::StrSplit(endpoint.address, ',')) {
    TOWLINE_RETURN_IF_ERROR(ValidateAddress(absl::StripAsciiWhitespace(address)));
  }

  if (endpoint.name_space.empty()) endpoint.name_space = GetEnv("TOWLINE_NAMESPACE");
  if (endpoint.name_space.empty()) endpoint.name_space = kDefaultNamespace;
  TOWLINE_RETURN_IF_ERROR(ValidateNamespace(endpoint.name_space));

  if (endpoint.token.empty() && endpoint.token_file.empty()) {
    endpoint.token_file = GetEnv("TOWLINE_TOKEN_FILE");
    if (endpoint.token_file.empty()) endpoint.token = GetEnv("TOWLINE_TOKEN");
  }
  return endpoint;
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

std::string DefaultTokenFile() {
  if (const std::string config = GetEnv("XDG_CONFIG_HOME"); !config.empty()) {
    return config + "/towline/token";
  }
  const std::string home = GetEnv("HOME");
  return home.empty() ? "" : home + "/.config/towline/token";
}

absl::StatusOr<std::string> ReadTokenFile(const std::string& path) {
  const absl::StatusOr<FileDescriptor> file = OpenFile(path, O_RDONLY);
  if (!file.ok()) return WithContext(file.status(), "token file");
  const std::string source = absl::StrCat("the token file ", path);
  const absl::StatusOr<std::string> text = ReadAt(file->get(), 0, 2 * kMaxTokenBytes);
  if (!text.ok()) return WithContext(text.status(), source);
  return CleanToken(*text, source);
}

absl::StatusOr<std::string> FindToken(const Endpoint& endpoint) {
  if (!endpoint.token.empty()) return CleanToken(endpoint.token, "the token setting");
  if (!endpoint.token_file.empty()) return ReadTokenFile(endpoint.token_file);
  absl::StatusOr<std::string> token = ReadTokenFile(DefaultTokenFile());
  if (absl::IsNotFound(token.status()) || absl::IsPermissionDenied(token.status())) return "";
  return token;
}

}  // namespace towline
