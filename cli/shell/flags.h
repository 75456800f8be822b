#ifndef TOWLINE_CLI_SHELL_FLAGS_H_
#define TOWLINE_CLI_SHELL_FLAGS_H_

#include <concepts>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "common/status.h"

namespace towline::cli {

// How the text of a flag becomes a value. An error is INVALID_ARGUMENT, and says what is expected.

// Not empty, so that an unset shell variable does not pass for a default.
absl::Status ParseValue(const std::string& text, std::string& value);

// Seconds, or numbers with units from "ns" to "d": "90", "1m30s", "7d". More than zero.
absl::Status ParseValue(const std::string& text, absl::Duration& value);

template <std::integral T>
absl::Status ParseValue(const std::string& text, T& value) {
  if (absl::SimpleAtoi(text, &value)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("expected a whole number from ",
                                                 std::numeric_limits<T>::min(), " to ",
                                                 std::numeric_limits<T>::max()));
}

// The value of -j: a number of tasks, or one that follows from the number of CPUs.
struct JobCount {
  bool is_relative() const { return cpu_percent > 0; }

  // At least 1. A share of the CPUs is rounded up.
  uint32_t For(uint32_t cpus) const;

  double cpu_percent = 0;
  int64_t added = 0;
};

// As in GNU parallel: "8", "50%" of the CPUs, or "+2" or "-1" more or fewer than those. Not zero.
absl::Status ParseValue(const std::string& text, JobCount& value);

template <typename T>
absl::Status ParseValue(const std::string& text, std::optional<T>& value) {
  return ParseValue(text, value.emplace());
}

// Each use of the flag adds a value.
template <typename T>
absl::Status ParseValue(const std::string& text, std::vector<T>& values) {
  return ParseValue(text, values.emplace_back());
}

absl::StatusOr<std::pair<std::string, std::string>> SplitAssignment(const std::string& text);

// Each use of the flag adds a "NAME=VALUE".
template <typename T>
absl::Status ParseValue(const std::string& text, std::map<std::string, T>& values) {
  TOWLINE_ASSIGN_OR_RETURN(const auto assignment, SplitAssignment(text));
  return ParseValue(assignment.second, values[assignment.first]);
}

// Returns "; did you mean NAME?" for the one of `known` that `typed` may be a slip for, or "".
std::string DidYouMean(absl::string_view typed, const std::vector<std::string>& known);

// What one subcommand accepts. It keeps the parser's heavy header in a single source file. The
// variables that it is given must outlive it, and keep their values where a flag is not used.
class Flags {
 public:
  enum class Kind : uint8_t { kSwitch, kValue, kRequired, kOptional };

  struct Flag {
    // "-j" and "--jobs". None for an argument that is known by its place.
    std::vector<std::string> Spellings() const;

    Kind kind;
    std::string names;
    std::string value_name;
    std::string help;
    std::function<absl::Status(const std::string&)> set;
  };

  // A flag without a value, which sets `value` to `when_given`. `names` is like "-0,--null".
  void Switch(std::string names, bool& value, std::string help, bool when_given = true);

  // A flag with a value. Of several uses the last holds, unless T is a vector or a map.
  template <typename T>
  void Value(std::string names, std::string value_name, T& value, std::string help) {
    flags_.push_back({Kind::kValue, std::move(names), std::move(value_name), std::move(help),
                      [&value](const std::string& text) { return ParseValue(text, value); }});
  }

  // An argument that is known by its place, such as "GROUP".
  void Required(std::string name, std::string& value, std::string help);
  void Optional(std::string name, std::string& value, std::string help);

  // Everything from the first word that is no flag, or after "--", exactly as it is.
  void Rest(std::vector<std::string>& words) { rest_ = &words; }

  // Instead of Rest: every word that is no flag, wherever it stands.
  void Words(std::vector<std::string>& words) {
    rest_ = &words;
    flags_among_rest_ = true;
  }

  // Sets the variables. Returns the list of flags, for people, if the arguments ask for help.
  absl::StatusOr<std::optional<std::string>> Parse(std::vector<std::string> arguments) const;

  const std::vector<Flag>& list() const { return flags_; }

 private:
  absl::Status NoSuchFlag(const std::string& word) const;

  std::vector<Flag> flags_;
  std::vector<std::string>* rest_ = nullptr;
  bool flags_among_rest_ = false;
};

// Returns whether a flag's value is `yes` rather than `no`, or nothing if it is empty.
absl::StatusOr<std::optional<bool>> ParseChoice(absl::string_view flag, const std::string& text,
                                                absl::string_view yes, absl::string_view no);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_SHELL_FLAGS_H_
