#include "server/access/tokens.h"

#include <glog/logging.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/endpoint.h"
#include "common/sha256.h"
#include "common/status.h"

namespace towline {
namespace {

constexpr size_t kRandomBytes = 32;
constexpr size_t kMinTokenBytes = 16;

// Each call is compared with all of them.
constexpr size_t kMaxRoleTokens = 1'000;

std::string NewSecret() {
  std::string bytes(kRandomBytes, '\0');
  PCHECK(getentropy(bytes.data(), bytes.size()) == 0);
  return absl::BytesToHexString(bytes);
}

absl::Status CheckLength(absl::string_view secret, absl::string_view source) {
  if (secret.size() >= kMinTokenBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(source, ": a token needs at least ", kMinTokenBytes,
                   " characters; `openssl rand -hex 32` makes a good one"));
}

absl::StatusOr<Token> ParseLine(const std::vector<std::string>& words, const std::string& source) {
  const auto* const role = std::ranges::find(kRoles, absl::AsciiStrToLower(words[0]), RoleName);
  if (words.size() != 2 || role == kRoles.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        source, ": expected `ROLE TOKEN`, where ROLE is admin, client, worker or read-only"));
  }
  TOWLINE_ASSIGN_OR_RETURN(std::string secret, CleanToken(words[1], source));
  TOWLINE_RETURN_IF_ERROR(CheckLength(secret, source));
  return Token(*role, std::move(secret));
}

}  // namespace

absl::string_view RoleName(Role role) {
  switch (role) {
    case Role::kReadOnly:
      return "read-only";
    case Role::kWorker:
      return "worker";
    case Role::kClient:
      return "client";
    case Role::kAdmin:
      break;
  }
  return "admin";
}

Token::Token(Role role, std::string secret) : role(role), secret(std::move(secret)) {
  Sha256 hash;
  hash.Add(this->secret);
  digest = hash.Finish();
}

std::string NewTokenFile() { return NewSecret() + "\n"; }

std::string NewRoleTokensFile() {
  std::string text = "# ROLE TOKEN. A running coordinator follows changes to this file.\n";
  for (const Role role : kRoles) absl::StrAppend(&text, RoleName(role), " ", NewSecret(), "\n");
  return text;
}

absl::StatusOr<Tokens> ParseRoleTokens(absl::string_view text, const std::string& path) {
  Tokens tokens;
  absl::flat_hash_set<std::string> digests;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    words.erase(std::ranges::find(words, '#', [](const std::string& word) { return word[0]; }),
                words.end());
    if (words.empty()) continue;
    const std::string source = absl::StrCat(path, ", line ", number);
    TOWLINE_ASSIGN_OR_RETURN(Token token, ParseLine(words, source));
    if (!digests.insert(token.digest).second) {
      return absl::InvalidArgumentError(source + ": an earlier line has the same token");
    }
    if (tokens.size() == kMaxRoleTokens) {
      return absl::InvalidArgumentError(
          absl::StrCat(path, " has more than ", kMaxRoleTokens, " tokens"));
    }
    tokens.push_back(std::move(token));
  }
  if (tokens.empty()) return absl::InvalidArgumentError(path + " has no line of `ROLE TOKEN`");
  return tokens;
}

absl::Status CheckSuccessors(const Tokens& old, const Tokens& fresh, const std::string& path) {
  const std::string& last = fresh.back().secret;
  if (std::ranges::find(old, last, &Token::secret) != old.end()) return absl::OkStatus();
  const auto continues = [&last](const Token& token) {
    return absl::StartsWith(token.secret, last);
  };
  if (std::ranges::any_of(old, continues)) {
    return absl::InvalidArgumentError(path + " ends in the middle of a token");
  }
  return CheckLength(last, path);
}

}  // namespace towline
