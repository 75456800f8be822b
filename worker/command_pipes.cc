#include "worker/command_pipes.h"

#include <initializer_list>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace towline::internal {
namespace {

bool IsOneOf(absl::string_view word, std::initializer_list<absl::string_view> words) {
  return absl::c_linear_search(words, word);
}

// For these, exit code 1 means "no match" or "they differ", and an error is 2.
bool AnswersWithOne(absl::string_view program) {
  return IsOneOf(program.substr(program.rfind('/') + 1),
                 {"grep", "egrep", "fgrep", "zgrep", "rg", "diff", "cmp"});
}

}  // namespace

void PipeGuard::AfterWord(size_t begin) {
  const absl::string_view word = absl::string_view(script_).substr(begin);
  Level& level = levels_.back();
  switch (level.expect) {
    case Expect::kLoopHead:
      if (word == "do") level.expect = Expect::kCommands;
      return;
    case Expect::kCaseHead:
      if (word == "in") level.expect = Expect::kPatterns;
      return;
    case Expect::kPatterns:
      if (word == "esac") Close();
      return;
    case Expect::kTest:
      if (word == "]]") Close();
      return;
    case Expect::kFunctionName:
      level.expect = Expect::kCommands;
      return;
    case Expect::kCommands:
      break;
  }
  if (level.begin.has_value() && !level.is_compound) {
    AddToCommand(begin);
  } else if (IsOneOf(word, {"{", "if", "while", "until"})) {
    Open(begin, Expect::kCommands);
  } else if (word == "for") {
    Open(begin, Expect::kLoopHead);
  } else if (word == "case") {
    Open(begin, Expect::kCaseHead);
  } else if (word == "[[") {
    Open(begin, Expect::kTest);
  } else if (word == "function") {
    level.expect = Expect::kFunctionName;
  } else if (IsOneOf(word, {"}", "fi", "done", "esac"})) {
    Close();
  } else if (IsOneOf(word, {"!", "then", "elif", "else", "do"})) {
    EndCommand();
  } else {
    AddToCommand(begin);
  }
}

void PipeGuard::BeforeOperator(absl::string_view token) {
  Level& level = levels_.back();
  if (level.expect != Expect::kCommands) {
    if (level.expect == Expect::kPatterns && token == ")") level.expect = Expect::kCommands;
  } else if (token == "(") {
    Open(script_.size(), Expect::kCommands);
  } else if (token == ")") {
    Close();
  } else {
    if (token == "|" && level.begin.has_value()) {
      script_.insert(*level.begin, absl::StrCat(" (trap 'towline_guard $? ",
                                                AnswersWithOne(level.program) ? 1 : 0, "' EXIT; "));
      script_ += ") ";
    }
    EndCommand();
    if (token == ";;") level.expect = Expect::kPatterns;
  }
}

void PipeGuard::AddToCommand(size_t begin) {
  Level& level = levels_.back();
  const absl::string_view word = absl::string_view(script_).substr(begin);
  if (!level.begin.has_value()) level.begin = begin;
  if (level.program.empty() && !absl::StrContains(word, '=')) level.program = std::string(word);
  level.is_compound = false;
}

void PipeGuard::EndCommand() { levels_.back() = {}; }

void PipeGuard::Open(size_t begin, Expect expect) {
  if (!levels_.back().begin.has_value()) levels_.back().begin = begin;
  levels_.push_back({.expect = expect});
}

void PipeGuard::Close() {
  if (levels_.size() == 1) return;  // The end of a command substitution, or a syntax error.
  levels_.pop_back();
  levels_.back().is_compound = true;
}

}  // namespace towline::internal
