// From a Command and an item to the words of a command line.

#include <array>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/types/span.h"
#include "common/text.h"
#include "worker/command.h"

namespace towline {
namespace {

constexpr size_t kNone = absl::string_view::npos;

// As `basename` and `dirname` do, this takes "a/b/" for "a/b".
absl::string_view WithoutTrailingSlashes(absl::string_view path) {
  while (path.size() > 1 && path.back() == '/') path.remove_suffix(1);
  return path;
}

absl::string_view BaseName(absl::string_view path) {
  path = WithoutTrailingSlashes(path);
  return path == "/" ? path : path.substr(path.rfind('/') + 1);
}

absl::string_view Folder(absl::string_view path) {
  path = WithoutTrailingSlashes(path);
  const size_t slash = path.rfind('/');
  return slash == kNone ? "." : WithoutTrailingSlashes(path.substr(0, slash + 1));
}

absl::string_view WithoutExtension(absl::string_view path) {
  const size_t dot = path.rfind('.');
  const size_t name = path.find_first_not_of('.', path.rfind('/') + 1);
  return dot != kNone && name != kNone && dot > name ? path.substr(0, dot) : path;
}

struct Placeholder {
  absl::string_view name;  // With its braces.
  absl::string_view value;
};

// Appends `word` to `out` with its placeholders replaced, and returns whether it had any.
bool Expand(absl::string_view word, absl::Span<const Placeholder> placeholders, std::string& out) {
  const auto starts = [&](absl::string_view text) -> const Placeholder* {
    const auto* found = absl::c_find_if(
        placeholders, [&](const Placeholder& each) { return absl::StartsWith(text, each.name); });
    return found == placeholders.end() ? nullptr : found;
  };
  bool replaced = false;
  while (!word.empty()) {
    if (const Placeholder* placeholder = starts(word)) {
      absl::StrAppend(&out, placeholder->value);
      word.remove_prefix(placeholder->name.size());
      replaced = true;
    } else if (const Placeholder* inner = word[0] == '{' ? starts(word.substr(1)) : nullptr;
               inner != nullptr && absl::StartsWith(word.substr(1 + inner->name.size()), "}")) {
      absl::StrAppend(&out, inner->name);
      word.remove_prefix(inner->name.size() + 2);
    } else {
      out.push_back(word[0]);
      word.remove_prefix(1);
    }
  }
  return replaced;
}

std::string QuoteWord(absl::string_view word) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("%+,-./:=@_", c);
  };
  if (!word.empty() && absl::c_all_of(word, is_plain)) return std::string(word);
  if (IsUtf8(word) && absl::c_none_of(word, absl::ascii_iscntrl)) {
    return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
  }
  std::string quoted = "$'";
  for (const char c : word) {
    if (c == '\n') {
      quoted += "\\n";
    } else if (absl::ascii_isprint(c) && c != '\'' && c != '\\') {
      quoted += c;
    } else {
      absl::StrAppendFormat(&quoted, "\\%03o", static_cast<unsigned char>(c));
    }
  }
  return quoted + "'";
}

}  // namespace

std::vector<std::string> ExpandCommand(const v1::Command& command, absl::string_view item,
                                       uint64_t index, uint32_t slot) {
  if (command.literal()) return {command.argv().begin(), command.argv().end()};
  const std::string number = absl::StrCat(index + 1);
  const std::string slot_number = absl::StrCat(slot + 1);
  const std::array<Placeholder, 7> placeholders = {{{"{}", item},
                                                    {"{.}", WithoutExtension(item)},
                                                    {"{/}", BaseName(item)},
                                                    {"{//}", Folder(item)},
                                                    {"{/.}", WithoutExtension(BaseName(item))},
                                                    {"{#}", number},
                                                    {"{%}", slot_number}}};
  std::vector<std::string> argv;
  bool replaced = false;
  for (const std::string& word : command.argv()) {
    replaced |= Expand(word, placeholders, argv.emplace_back());
  }
  if (!replaced) argv.emplace_back(item);
  return argv;
}

std::string QuoteCommand(const std::vector<std::string>& argv) {
  return absl::StrJoin(
      argv, " ", [](std::string* out, const std::string& word) { out->append(QuoteWord(word)); });
}

}  // namespace towline
