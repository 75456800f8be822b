#include "client/command/paths.h"

#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "client/command/file_state.h"
#include "common/endpoint.h"

namespace towline {
namespace {

// Each path costs every task a system call. Only a long script reaches this, and words of the
// command line itself are taken first.
constexpr size_t kMaxPaths = 1024;
constexpr size_t kMaxBases = 8;

// As in `--shell 'sh -c "cat data/{}"'`.
constexpr int kMaxScriptDepth = 3;

constexpr absl::string_view kSeparators = " \t\n;|&<>()`";

// "." often stands for a missing value in a table, and no task depends on all of "/".
bool CouldBePath(absl::string_view text) {
  return text.size() < PATH_MAX && text.find_first_not_of("./") != absl::string_view::npos &&
         !absl::StrContains(text, '\0');
}

std::string ResolveVariable(absl::string_view word) {
  for (const absl::string_view here : {"$PWD/", "${PWD}/"}) {
    if (absl::ConsumePrefix(&word, here)) return std::string(word);
  }
  for (const absl::string_view home : {"~/", "$HOME/", "${HOME}/"}) {
    if (absl::ConsumePrefix(&word, home)) return absl::StrCat(GetEnv("HOME"), "/", word);
  }
  return std::string(word);
}

// Removes a word from the front of `script`, and returns it without its quotes.
std::string TakeWord(absl::string_view& script, bool& has_wildcard) {
  std::string word;
  while (!script.empty() && !absl::StrContains(kSeparators, script.front())) {
    const char first = script.front();
    size_t used = 1;
    if (first == '\'' || first == '"') {
      const size_t end = std::min(script.find(first, 1), script.size());
      absl::StrAppend(&word, script.substr(1, end - 1));
      used = end + 1;
    } else if (first == '\\') {
      absl::StrAppend(&word, script.substr(1, 1));
      used = 2;
    } else {
      // A field's name can hold spaces, as in "{Batch Size}". A shell's group begins with one.
      if (first == '{' && !absl::StartsWith(script, "{ ")) {
        const size_t end = script.find_first_of("{}\n", 1);
        if (end != absl::string_view::npos && script[end] == '}') used = end + 1;
      }
      has_wildcard |=
          first == '*' || first == '?' || (first == '[' && !word.empty() && word != "[");
      absl::StrAppend(&word, script.substr(0, used));
    }
    script.remove_prefix(std::min(used, script.size()));
  }
  return word;
}

class Collector {
 public:
  // `previous` is the word before it.
  void AddWord(absl::string_view previous, absl::string_view word) {
    Add(word, paths_.words);
    if (const size_t equals = word.find('='); equals != absl::string_view::npos) {
      Add(word.substr(equals + 1), paths_.words);
    }
    // As in "tool '{}_*.csv'".
    if (absl::StrContains(word, '*') && absl::StrContains(word, '{')) Add(word, paths_.patterns);
    // As in "python -m tools.train".
    if (previous == "-m") {
      const std::string module = absl::StrReplaceAll(word, {{".", "/"}});
      Add(module + ".py", paths_.words);
      Add(module + "/__main__.py", paths_.words);
    }
    // As in "awk -fsum.awk".
    if (absl::ConsumePrefix(&word, "-f")) Add(word, paths_.words);
  }

  // Unless it `is_code` for sure, a ">" may be only text.
  void AddScript(absl::string_view script, int depth, bool is_code) {
    std::string previous;
    bool redirected = false;
    while (!script.empty()) {
      if (absl::StrContains(kSeparators, script.front())) {
        redirected = redirected || (is_code && script.front() == '>');
        script.remove_prefix(1);
        continue;
      }
      bool has_wildcard = false;
      std::string word = TakeWord(script, has_wildcard);
      if (std::exchange(redirected, false)) {
        Add(word, paths_.targets);
      } else if (previous == "cd") {
        Enter(word);
      } else if (has_wildcard && is_code && word != "*") {  // That is mostly in `case` or a sum.
        Add(word, paths_.patterns);
      } else {
        AddWord(previous, word);
        AddIfScript(previous, word, depth + 1);
      }
      previous = std::move(word);
    }
  }

  void AddIfScript(absl::string_view previous, absl::string_view word, int depth) {
    if (depth < kMaxScriptDepth && word.find_first_of(kSeparators) != absl::string_view::npos) {
      // As in "sh -c" and "bash -ec".
      AddScript(word, depth, absl::StartsWith(previous, "-") && absl::EndsWith(previous, "c"));
    }
  }

  CommandPaths Finish() { return std::move(paths_); }

 private:
  void Add(absl::string_view word, std::set<std::string>& paths) const {
    const std::string path = ResolveVariable(word);
    if (paths.size() >= kMaxPaths || !CouldBePath(path)) return;
    paths.insert(path);
    if (path.starts_with('/')) return;
    for (const std::string& base : bases_) {
      paths.insert(absl::StrCat(base, "/", absl::StripPrefix(path, "./")));
    }
  }

  void Enter(absl::string_view folder) {
    Add(folder, paths_.words);
    std::set<std::string> entered;
    Add(folder, entered);
    paths_.entered.insert(entered.begin(), entered.end());
    if (bases_.size() < kMaxBases) bases_.merge(entered);
  }

  CommandPaths paths_;
  std::set<std::string> bases_;  // Where the script may be after its `cd` commands.
};

}  // namespace

std::set<std::string> PathsOfItem(const CommandItem& item) {
  std::set<std::string> paths;
  if (item.fields.empty() && CouldBePath(item.text)) paths.insert(item.text);
  for (const CommandItem::Field& field : item.fields) {
    if (CouldBePath(field.value)) paths.insert(field.value);
  }
  return paths;
}

CommandPaths CommandPaths::Of(const v1::Command& command) {
  Collector collector;
  if (command.shell()) {
    collector.AddScript(absl::StrJoin(command.argv(), " "), /*depth=*/0, /*is_code=*/true);
    return collector.Finish();
  }
  absl::string_view previous;
  for (const std::string& word : command.argv()) {
    collector.AddWord(std::exchange(previous, word), word);
  }
  for (const std::string& word : command.argv()) {
    collector.AddIfScript(std::exchange(previous, word), word, /*depth=*/0);
  }
  return collector.Finish();
}

std::vector<v1::FileState> CommandPaths::CommonFolders(const std::string& folder,
                                                       bool has_fields) const {
  std::vector<v1::FileState> found;
  for (const std::string& word : words) {
    if (HasPlaceholder(word, has_fields) || entered.contains(word)) continue;
    v1::FileState state = StatFile(folder, word);
    struct stat file = {};
    if (state.kind() == v1::FileState::KIND_FOLDER &&
        stat((std::filesystem::path(folder) / word).c_str(), &file) == 0 &&
        (file.st_mode & S_ISVTX) == 0) {
      found.push_back(std::move(state));
    }
  }
  for (const std::string& pattern : patterns) {
    if (!HasPlaceholder(pattern, has_fields)) found.push_back(PatternState(pattern));
  }
  return found;
}

std::set<std::string> ExpandPaths(const std::set<std::string>& words, const Bindings& bindings) {
  std::set<std::string> paths;
  for (const std::string& word : words) {
    // What belongs to a slot is scratch.
    if (!HasPlaceholder(word, !bindings.item.fields.empty()) || absl::StrContains(word, "{%}")) {
      continue;
    }
    absl::StatusOr<std::string> path = ExpandWord(word, bindings);
    if (path.ok() && CouldBePath(*path)) paths.insert(*std::move(path));
  }
  return paths;
}

std::set<std::string> ExpandPatterns(const std::set<std::string>& patterns,
                                     const Bindings& bindings) {
  if (patterns.empty()) return {};
  CommandItem item = bindings.item;
  item.text = EscapePattern(item.text);
  for (CommandItem::Field& field : item.fields) field.value = EscapePattern(field.value);
  return ExpandPaths(patterns, {item, bindings.index});
}

}  // namespace towline
