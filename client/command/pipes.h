// Making a script fail when a command before a "|" does.
//
// A shell reports only the last command of a pipeline, so `zcat FILE | wc -l` succeeds on a corrupt
// file. `set -o pipefail` is no remedy: Debian 12's /bin/sh does not have it, and it would turn
// `if zcat FILE | grep -q WORD` false whenever grep leaves before zcat is done. Instead, each such
// command runs below a subshell whose EXIT trap signals the script's shell if the command has
// failed. So the script can end early, but it never takes another branch than it would have.

#ifndef TOWLINE_CLIENT_COMMAND_PIPES_H_
#define TOWLINE_CLIENT_COMMAND_PIPES_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace towline::internal {

// What a script with guards must begin with. It has no newline, so that lines keep their numbers.
// Exit code 141 is SIGPIPE: the reader had enough. VTALRM is a signal that scripts have no use for.
// towline_arm returns the status that it is given, so that a guarded command sees the same $?.
inline constexpr absl::string_view kPipeGuardPrologue =
    R"(trap 'exit 1' VTALRM; )"
    R"(towline_guard() { case $1 in 0|141) ;; *) kill -s VTALRM "$$"; )"
    R"(echo "towline: a command before a | ended with exit code $1; )"
    R"(if that is no failure, write it as { COMMAND || true; }" >&2;; esac; }; )"
    R"(towline_arm() { trap 'towline_guard "$?"' EXIT; return "$1"; }; )"
    R"(towline_check() { [ "$1" = "$2" ] || towline_guard "$1"; return "$1"; }; )"
    R"(towline_allow_1() { [ "$1" = 1 ] || return "$1"; }; )";

// Follows a list of commands, token by token, while it is being appended to `script`, and puts a
// guard around each command that a "|" follows. A command substitution is a list of its own.
class PipeGuard {
 public:
  // `script` must outlive it.
  explicit PipeGuard(std::string& script) : script_(script), levels_(1) {}

  // Call it after appending a word or a redirection, which began at offset `begin`.
  void AfterWord(size_t begin);

  // Call it before appending a control operator, such as "|", "||", "(", ";;" or a newline.
  void BeforeOperator(absl::string_view token);

 private:
  enum class Expect : uint8_t {
    kCommands,
    kLoopHead,  // Up to the `do` of a `for`.
    kCaseHead,  // Up to the `in`.
    kPatterns,  // Up to the ")".

    // Where /bin/sh is bash:
    kTest,  // Up to the "]]".
    kFunctionName,
  };

  enum class Compound : uint8_t {
    kGroup,  // In braces or parentheses.
    kLoopOrIf,
    kOther,
  };

  // A stretch of the script whose status can be other than 0 though nothing has failed.
  struct Question {
    size_t begin = 0;
    size_t end = 0;
    bool is_loop_or_if = false;  // Otherwise it is a program that answers with exit code 1.
  };

  // A simple command.
  struct Span {
    size_t begin = 0;
    size_t end = 0;
    bool answers_with_one = false;
  };

  struct Command {
    std::optional<size_t> begin;
    std::string program;
    bool awaits_file = false;  // Its last word is the operator of a redirection.
    bool is_compound = false;  // It ends with a closed compound, which a keyword may follow.
  };

  // The whole list, or a compound command that is open.
  struct Level {
    Expect expect = Expect::kCommands;
    Compound compound = Compound::kOther;
    size_t begin = 0;
    Command command;                   // The one under way.
    std::optional<Question> question;  // What gives the latest command its status, if it is one.
    bool negated = false;              // The pipeline under way began with "!".

    // The commands, other than tests, that can give the latest command its status; and those that
    // have done so for an earlier branch.
    std::vector<Span> last;
    std::vector<Span> last_of_branches;
    size_t joined = 0;  // How many of `last` are of earlier commands, up to a "&&".
  };

  void AddToCommand(size_t begin);
  void EndCommand();
  void EndBranch();
  void Open(size_t begin, Compound compound, Expect expect = Expect::kCommands);
  void Close();
  void GuardCommand();
  void Wrap(size_t begin, size_t end, absl::string_view before, absl::string_view after);

  std::string& script_;
  std::vector<Level> levels_;
};

}  // namespace towline::internal

#endif  // TOWLINE_CLIENT_COMMAND_PIPES_H_
