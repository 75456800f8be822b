// Making a script fail when a command before a "|" does.
//
// A shell reports only the last command of a pipeline, so `zcat FILE | wc -l` succeeds on a corrupt
// file. `set -o pipefail` is no remedy: Debian 12's /bin/sh does not have it, and it would turn
// `if zcat FILE | grep -q WORD` false whenever grep leaves before zcat is done. Instead, each such
// command gets an EXIT trap, which signals the script's shell if the command has failed. So the
// script can end early, but it never takes another branch than it would have.

#ifndef TOWLINE_WORKER_COMMAND_PIPES_H_
#define TOWLINE_WORKER_COMMAND_PIPES_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace towline::internal {

// What a script with guards must begin with. It has no newline, so that lines keep their numbers.
// Exit code 141 is SIGPIPE: the reader had enough. VTALRM is a signal that scripts have no use for.
inline constexpr absl::string_view kPipeGuardPrologue =
    "trap 'exit 1' VTALRM; towline_guard() { case $1 in 0|141|$2) ;; *) kill -s VTALRM $$; "
    "echo \"towline: a command before a | ended with exit code $1\" >&2;; esac; }; ";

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

  // The whole list, or a compound command that is open.
  struct Level {
    Expect expect = Expect::kCommands;
    std::optional<size_t> begin;  // Of the command under way.
    std::string program;          // Its first word that is no assignment.
    bool is_compound = false;     // It ends with a closed compound, which a keyword may follow.
  };

  void AddToCommand(size_t begin);
  void EndCommand();
  void Open(size_t begin, Expect expect);
  void Close();

  std::string& script_;
  std::vector<Level> levels_;
};

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_COMMAND_PIPES_H_
