// The files that hold the coordinator's tokens. Errors never quote them.

#ifndef TOWLINE_SERVER_ACCESS_TOKENS_H_
#define TOWLINE_SERVER_ACCESS_TOKENS_H_

#include <array>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/access/access.h"

namespace towline {

inline constexpr std::array kRoles = {Role::kAdmin, Role::kClient, Role::kWorker, Role::kReadOnly};

struct Token {
  Token(Role role, std::string secret);

  Role role;
  std::string secret;
  std::string digest;  // What is compared, so that not even the length shows.
};

using Tokens = std::vector<Token>;

// The content of a new file of the single token, and of a new file of role tokens.
std::string NewTokenFile();
std::string NewRoleTokensFile();

// Returns at least one token. `text` is from ReadSettingsFile.
absl::StatusOr<Tokens> ParseRoleTokens(absl::string_view text, const std::string& path);

// Refuses to replace `old` with tokens that look like a file that was cut short.
absl::Status CheckSuccessors(const Tokens& old, const Tokens& fresh, const std::string& path);

}  // namespace towline

#endif  // TOWLINE_SERVER_ACCESS_TOKENS_H_
