#include "common/net/join_file.h"

#include <map>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/endpoint.h"
#include "common/status.h"

namespace towline {

absl::StatusOr<JoinFile> JoinFile::Read(const std::string& path) {
  TOWLINE_ASSIGN_OR_RETURN(const std::string text, ReadSettingsFile(path, "join file"));
  const std::string source = absl::StrCat("the join file ", path);
  JoinFile join;
  std::string trust;
  std::map<std::string, std::string*> unseen = {{"address", &join.address},
                                                {"token", &join.token},
                                                {"tls-name", &join.tls_name},
                                                {"tls-ca", &trust}};
  int number = 0;
  bool in_certificate = false;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    if (line.empty() || absl::StartsWith(line, "#")) continue;
    if (in_certificate || absl::StartsWith(line, "-----BEGIN")) {
      absl::StrAppend(&join.roots_pem, line, "\n");
      in_certificate = !absl::StartsWith(line, "-----END");
      continue;
    }
    const std::pair<std::string, std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 1));
    const auto field = unseen.extract(std::string(absl::StripAsciiWhitespace(parts.first)));
    if (field.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(source, ", line ", number,
                                                     ": expected `address:`, `token:`, `tls-name:` "
                                                     "or `tls-ca:`, each once, or a certificate"));
    }
    *field.mapped() = std::string(absl::StripAsciiWhitespace(parts.second));
  }
  if (trust != (join.roots_pem.empty() ? kSystemRoots : "")) {
    return absl::InvalidArgumentError(absl::StrCat(
        source, " must have either a certificate or `tls-ca: system`; is it cut short?"));
  }
  if (!join.address.empty() && !ValidateAddresses(join.address).ok()) {
    return absl::InvalidArgumentError(absl::StrCat(source, ": `address:` must be HOST:PORT"));
  }
  if (!join.token.empty()) {
    TOWLINE_RETURN_IF_ERROR(CleanToken(join.token, source + ": `token:`").status());
  }
  return join;
}

std::string JoinFile::Format() const {
  std::string text = "# For `towline --join`. Keep it as secret as a password.\n";
  const auto add = [&text](const char* name, const std::string& value) {
    if (!value.empty()) absl::StrAppend(&text, name, ": ", value, "\n");
  };
  add("address", address);
  add("token", token);
  add("tls-name", tls_name);
  add("tls-ca", roots_pem.empty() ? kSystemRoots : "");
  return text + roots_pem;
}

}  // namespace towline
