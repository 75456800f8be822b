// From a Command and an item to the words of a command line. towline/v1/command.proto specifies
// the placeholders.

#ifndef TOWLINE_CLIENT_COMMAND_COMMAND_LINE_H_
#define TOWLINE_CLIENT_COMMAND_COMMAND_LINE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "towline/v1/command.pb.h"

namespace towline {

// What one task works on: a line, or a record with fields.
struct CommandItem {
  struct Field {
    std::string name;  // Empty if it is known only by its place.
    std::string value;

    bool operator==(const Field&) const = default;
  };

  std::string text;
  std::vector<Field> fields;

  // Where it begins in its file, from 1, for messages. 0 if that is not known.
  uint64_t line = 0;
};

// What a task's placeholders stand for. The numbers count from 0.
struct Bindings {
  const CommandItem& item;
  uint64_t index = 0;
  uint32_t slot = 0;
};

// The next three fail with INVALID_ARGUMENT, for an unknown field or a value that cannot be used.

// Returns the arguments that `command` runs with. It needs an `argv`.
absl::StatusOr<std::vector<std::string>> ExpandCommand(const v1::Command& command,
                                                       const Bindings& bindings);

// Returns the same as a line for people, which a shell would read to the same effect, but
// for the check of a script's pipelines.
absl::StatusOr<std::string> DescribeCommand(const v1::Command& command, const Bindings& bindings);

// Returns `word`, such as a path, with its placeholders replaced.
absl::StatusOr<std::string> ExpandWord(absl::string_view word, const Bindings& bindings);

// Whether `word` has one, for items with fields or for those without.
bool HasPlaceholder(absl::string_view word, bool has_fields);

// The fields that some words use by name.
struct FieldNames {
  void Add(absl::string_view word);

  std::vector<std::string> required;  // "in" for "{in/.}-{2}".
  std::vector<std::string> possible;  // "km/h" for "{km/h}", which is plain text if there is none.
};

// Returns what is left of a field's name without the differences that a placeholder ignores.
std::string FoldFieldName(absl::string_view name);

// Returns `argv` as one line for people, which a shell would read as the same words.
std::string QuoteCommand(const std::vector<std::string>& argv);

}  // namespace towline

#endif  // TOWLINE_CLIENT_COMMAND_COMMAND_LINE_H_
