// Putting values into a shell script, without the shell ever reading them as script.

#ifndef TOWLINE_CLIENT_COMMAND_SCRIPT_H_
#define TOWLINE_CLIENT_COMMAND_SCRIPT_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace towline::internal {

// Marks the place of a value. No script can hold this byte otherwise.
inline constexpr char kHole = '\0';

enum class Quoting : uint8_t {
  kBare,
  kSingle,
  kDouble,
  kText,  // Expansions work, but quotes do not: a here-document, or ${...} inside quotes.
  kArithmetic,
};

struct FilledScript {
  std::string text;

  // Whether the script ends with a hole that is a whole argument of a command.
  bool ends_with_argument = false;

  // The holes that are the whole name of a file which ">" empties.
  std::vector<size_t> overwritten_holes;
};

// Returns the text that is to stand in a hole, by its number from 0.
using HoleFiller = absl::FunctionRef<std::string(size_t hole, Quoting quoting)>;

// Follows the quoting of a POSIX shell script and fills its holes. Where the shell would not expand
// a variable in a hole, such as under <<'END', the text around it is rewritten to the same effect.
// Syntax errors are left for the shell to report.
absl::StatusOr<FilledScript> FillScript(absl::string_view script, HoleFiller fill);

// Returns a script that does the same, but fails once a command before a "|" has failed. `script`
// has no holes.
absl::StatusOr<std::string> GuardPipes(absl::string_view script);

}  // namespace towline::internal

#endif  // TOWLINE_CLIENT_COMMAND_SCRIPT_H_
