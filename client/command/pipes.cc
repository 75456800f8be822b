#include "client/command/pipes.h"

#include <initializer_list>
#include <iterator>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"

namespace towline::internal {
namespace {

bool IsOneOf(absl::string_view word, std::initializer_list<absl::string_view> words) {
  return absl::c_linear_search(words, word);
}

// For these, exit code 1 means "no match" or "they differ", and an error is 2. Under xargs both
// become 123, which therefore stays a failure.
bool AnswersWithOne(absl::string_view word) {
  const std::string program = absl::StrReplaceAll(word, {{"\"", ""}, {"'", ""}, {"\\", ""}});
  return IsOneOf(program.substr(program.rfind('/') + 1),
                 {"grep", "egrep", "fgrep", "zgrep", "rg", "diff", "cmp"});
}

// These give a status that is an answer or is meant, and is no failure of theirs.
bool IsTest(absl::string_view program) {
  return IsOneOf(program, {"[", "test", "expr", "let", "read", "break", "continue", "return"});
}

// Whether a word at the front of a command leaves its program yet to come: an assignment, the
// number of a redirected file, or a launcher that passes the program's exit code on, and its
// options, times and signals.
bool PrecedesProgram(absl::string_view word) {
  const bool is_number = word.find_first_not_of("0123456789.") != 0 &&
                         word.find_first_not_of("0123456789.smhd") == absl::string_view::npos;
  return absl::StrContains(word, '=') || is_number || IsOneOf(word, {"INT", "KILL", "TERM"}) ||
         absl::StartsWith(word, "-") ||
         IsOneOf(word, {"command", "env", "exec", "git", "nice", "stdbuf", "time", "timeout"});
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
  if (level.command.begin.has_value() && !level.command.is_compound) return AddToCommand(begin);
  if (word == "{") {
    Open(begin, Compound::kGroup);
  } else if (IsOneOf(word, {"if", "while", "until"})) {
    Open(begin, Compound::kLoopOrIf);
  } else if (word == "for") {
    Open(begin, Compound::kLoopOrIf, Expect::kLoopHead);
  } else if (word == "case") {
    Open(begin, Compound::kOther, Expect::kCaseHead);
  } else if (word == "[[") {
    Open(begin, Compound::kOther, Expect::kTest);
  } else if (word == "function") {
    level.expect = Expect::kFunctionName;
  } else if (IsOneOf(word, {"}", "fi", "done", "esac"})) {
    Close();
  } else if (IsOneOf(word, {"!", "then", "elif", "else", "do"})) {
    if (word == "elif" || word == "else") EndBranch();
    level.negated = word == "!";
    if (!level.negated) level.joined = 0;
    level.last.resize(level.joined);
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
    Open(script_.size(), Compound::kGroup);
  } else if (token == ")") {
    Close();
  } else {
    if (token == "|" && level.command.begin.has_value()) GuardCommand();
    if (token != "|" && level.command.begin.has_value()) {
      level.negated = false;
      level.joined = token == "&&" ? level.last.size() : 0;
    }
    EndCommand();
    if (token == ";;") {
      EndBranch();
      level.expect = Expect::kPatterns;
    }
  }
}

void PipeGuard::AddToCommand(size_t begin) {
  Level& level = levels_.back();
  Command& command = level.command;
  const absl::string_view word = absl::string_view(script_).substr(begin);
  if (!command.begin.has_value()) {
    command.begin = begin;
    level.question.reset();
    level.last.resize(level.joined);
  }
  command.is_compound = false;
  const bool redirects = absl::StartsWith(word, "<") || absl::StartsWith(word, ">");
  // The operator of a here-document comes with its delimiter.
  const bool is_file = std::exchange(
      command.awaits_file, redirects && word.find_first_not_of("<>&|") == absl::string_view::npos);
  if (command.program.empty() && !redirects && !is_file && !PrecedesProgram(word)) {
    command.program = std::string(word);
  }
  if (AnswersWithOne(command.program)) {
    level.question = {.begin = *command.begin, .end = script_.size()};
  }
  if (!command.program.empty() && !IsTest(command.program) && !level.negated) {
    level.last.resize(level.joined);
    level.last.push_back({*command.begin, script_.size(), AnswersWithOne(command.program)});
  }
}

void PipeGuard::EndCommand() { levels_.back().command = {}; }

void PipeGuard::EndBranch() {
  Level& level = levels_.back();
  absl::c_copy(std::exchange(level.last, {}), std::back_inserter(level.last_of_branches));
  level.joined = 0;
}

void PipeGuard::Open(size_t begin, Compound compound, Expect expect) {
  Command& command = levels_.back().command;
  if (!command.begin.has_value()) command.begin = begin;
  levels_.push_back({.expect = expect, .compound = compound, .begin = begin});
}

void PipeGuard::Close() {
  if (levels_.size() == 1) return;  // The end of a command substitution, or a syntax error.
  EndBranch();
  const Level closed = std::move(levels_.back());
  levels_.pop_back();
  Level& level = levels_.back();
  level.command.is_compound = true;
  level.last.resize(level.joined);
  if (!level.negated) absl::c_copy(closed.last_of_branches, std::back_inserter(level.last));
  level.question = closed.compound == Compound::kGroup ? closed.question : std::nullopt;
  if (closed.compound == Compound::kLoopOrIf) {
    level.question = {.begin = closed.begin, .end = script_.size(), .is_loop_or_if = true};
  }
}

void PipeGuard::GuardCommand() {
  Level& level = levels_.back();
  if (const std::optional<Question> question = std::exchange(level.question, std::nullopt)) {
    if (question->is_loop_or_if) {
      // Its own status is often that of a test, and only that of the last round. Its redirections
      // stay outside, so they can still fail it, as can `exit` and `set -e`.
      const size_t old_size = script_.size();
      for (; level.last.size() > level.joined; level.last.pop_back()) {
        const Span span = level.last.back();
        Wrap(span.begin, span.end, "{ ",
             span.answers_with_one ? R"(; towline_check "$?" 1; })"
                                   : R"(; towline_check "$?" 0; })");
      }
      Wrap(question->begin, question->end + (script_.size() - old_size), "{ ", "; :; }");
    } else {
      Wrap(question->begin, question->end, "{ ( ", R"( ) || towline_allow_1 "$?"; })");
    }
  }
  level.last.resize(level.joined);
  // The "&&" keeps `set -e` from acting on the old status. In the inner subshell, `exec` and `trap`
  // cannot remove the guard.
  Wrap(*level.command.begin, script_.size(), R"( (towline_arm "$?" && :; ( )", " ) ) ");
}

void PipeGuard::Wrap(size_t begin, size_t end, absl::string_view before, absl::string_view after) {
  script_.insert(end, after.data(), after.size());
  script_.insert(begin, before.data(), before.size());
}

}  // namespace towline::internal
