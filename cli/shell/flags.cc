#include "cli/shell/flags.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace towline::cli {
namespace {

// How many letters must be added, dropped, changed or swapped with the next to make `b` of `a`.
size_t Distance(absl::string_view a, absl::string_view b) {
  std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      cost[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                             cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost[a.size()][b.size()];
}

std::string Stem(absl::string_view name) {
  constexpr size_t kLongestName = 64;
  while (absl::ConsumePrefix(&name, "-")) {
  }
  return absl::AsciiStrToLower(name.substr(0, kLongestName));
}

}  // namespace

std::string DidYouMean(absl::string_view typed, const std::vector<std::string>& known) {
  const std::string stem = Stem(typed);
  const size_t tolerance = (stem.size() + 1) / 3;
  const std::string* best = nullptr;
  size_t least = tolerance + 1;
  for (const std::string& name : known) {
    size_t distance = Distance(stem, Stem(name));
    if (stem.size() >= 3 && absl::StartsWith(Stem(name), stem)) {
      distance = std::min(distance, tolerance);
    }
    if (distance < least) best = &name;
    least = std::min(least, distance);
  }
  return best == nullptr ? "" : absl::StrCat("; did you mean ", *best, "?");
}

absl::Status ParseValue(const std::string& text, std::string& value) {
  if (text.empty()) return absl::InvalidArgumentError("the value is empty");
  value = text;
  return absl::OkStatus();
}

absl::Status ParseValue(const std::string& text, absl::Duration& value) {
  absl::string_view days = text;
  bool parsed = false;
  if (absl::ConsumeSuffix(&days, "d")) {
    double count = 0;
    parsed = absl::SimpleAtod(days, &count);
    value = absl::Hours(24) * count;
  } else {
    double seconds = 0;
    parsed = absl::ParseDuration(absl::SimpleAtod(text, &seconds) ? text + "s" : text, &value);
  }
  if (parsed && value > absl::ZeroDuration() && value < absl::InfiniteDuration()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("expected a time above zero, such as 500ms, 30s, 1h30m or 7d");
}

uint32_t JobCount::For(uint32_t cpus) const {
  const double count = std::ceil(cpus * cpu_percent / 100) + static_cast<double>(added);
  return static_cast<uint32_t>(std::clamp<double>(count, 1, std::numeric_limits<uint32_t>::max()));
}

absl::Status ParseValue(const std::string& text, JobCount& value) {
  value = {};
  absl::string_view number = text;
  const bool fewer = absl::ConsumePrefix(&number, "-");
  const bool has_sign = fewer || absl::ConsumePrefix(&number, "+");
  const bool is_share = !has_sign && absl::ConsumeSuffix(&number, "%");
  bool parsed = number.find_first_not_of("0123456789.") == absl::string_view::npos;
  if (is_share) {
    parsed = parsed && absl::SimpleAtod(number, &value.cpu_percent);
  } else {
    uint32_t count = 0;
    parsed = parsed && absl::SimpleAtoi(number, &count);
    value = {.cpu_percent = has_sign ? 100.0 : 0.0, .added = fewer ? -int64_t{count} : count};
  }
  if (parsed && (value.is_relative() || value.added > 0)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "-j must be a number from 1, a share of the CPUs such as 50%, or +N or -N for so many more "
      "or fewer than the CPUs");
}

absl::StatusOr<std::pair<std::string, std::string>> SplitAssignment(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos) {
    return absl::InvalidArgumentError("expected NAME=VALUE");
  }
  return std::pair(text.substr(0, equals), text.substr(equals + 1));
}

std::vector<std::string> Flags::Flag::Spellings() const {
  if (kind == Kind::kRequired || kind == Kind::kOptional) return {};
  return absl::StrSplit(names, ',');
}

void Flags::Switch(std::string names, bool& value, std::string help, bool when_given) {
  flags_.push_back({Kind::kSwitch, std::move(names), "", std::move(help),
                    [&value, when_given](const std::string&) {
                      value = when_given;
                      return absl::OkStatus();
                    }});
}

void Flags::Required(std::string name, std::string& value, std::string help) {
  Optional(std::move(name), value, std::move(help));
  flags_.back().kind = Kind::kRequired;
}

void Flags::Optional(std::string name, std::string& value, std::string help) {
  Value(std::move(name), "", value, std::move(help));
  flags_.back().kind = Kind::kOptional;
}

absl::StatusOr<std::optional<std::string>> Flags::Parse(std::vector<std::string> arguments) const {
  // The parser gives meanings to words such as "[a,b]", so it must not see a command's.
  std::vector<std::string> tail;
  if (rest_ != nullptr) {
    const auto dashes = std::ranges::find(arguments, "--");
    tail.assign(dashes, arguments.end());
    arguments.erase(dashes, arguments.end());
  }

  CLI::App parser;
  parser.prefix_command(rest_ != nullptr && !flags_among_rest_);
  parser.allow_extras(flags_among_rest_);
  std::vector<const CLI::Option*> options;
  std::string help;
  for (const Flag& flag : flags_) {
    CLI::Option* option = flag.kind == Kind::kSwitch
                              ? parser.add_flag(flag.names)->disable_flag_override()
                              : parser.add_option(flag.names);
    if (flag.kind == Kind::kValue) option->take_all();
    options.push_back(option->required(flag.kind == Kind::kRequired));
    const std::string names = absl::StrReplaceAll(flag.names, {{",", ", "}});
    absl::StrAppendFormat(&help, "  %-23s %s\n", names + " " + flag.value_name, flag.help);
  }

  try {
    std::ranges::reverse(arguments);
    parser.parse(arguments);
  } catch (const CLI::CallForHelp&) {
    return help;
  } catch (const CLI::Error& error) {
    for (const std::string& word : parser.remaining()) {
      if (word == "--") break;
      if (absl::StartsWith(word, "-")) return NoSuchFlag(word);
    }
    return absl::InvalidArgumentError(error.what());
  }

  if (rest_ != nullptr) {
    *rest_ = parser.remaining();
    for (const std::string& word : *rest_) {
      if (absl::StartsWith(word, "-")) return NoSuchFlag(word);
      if (!flags_among_rest_) break;
    }
    // A "--" after the command's first word is the command's own.
    const bool drop_dashes = !tail.empty() && (rest_->empty() || flags_among_rest_);
    rest_->insert(rest_->end(), tail.begin() + drop_dashes, tail.end());
  }
  for (size_t i = 0; i < flags_.size(); ++i) {
    for (const std::string& text : options[i]->results()) {
      TOWLINE_RETURN_IF_ERROR(
          WithContext(flags_[i].set(text), absl::StrCat(options[i]->get_name(), " `", text, "`")));
    }
  }
  return std::nullopt;
}

absl::Status Flags::NoSuchFlag(const std::string& word) const {
  std::vector<std::string> known = {"--help"};
  for (const Flag& flag : flags_) {
    for (std::string& name : flag.Spellings()) known.push_back(std::move(name));
  }
  const std::string name = word.substr(0, word.find('='));
  return absl::InvalidArgumentError(
      absl::StrCat("there is no flag ", name, DidYouMean(name, known)));
}

absl::StatusOr<std::optional<bool>> ParseChoice(absl::string_view flag, const std::string& text,
                                                absl::string_view yes, absl::string_view no) {
  if (text.empty()) return std::nullopt;
  if (text == yes || text == no) return text == yes;
  return absl::InvalidArgumentError(
      absl::StrCat(flag, " `", text, "`: expected `", yes, "` or `", no, "`"));
}

}  // namespace towline::cli
