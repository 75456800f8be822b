#include "client/command/command_line.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/command/file_state.h"
#include "client/command/script.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace towline {
namespace {

using internal::FilledScript;
using internal::kHole;
using internal::Quoting;

constexpr size_t kNone = absl::string_view::npos;

// Linux takes no longer argument.
constexpr size_t kMaxValueBytes = 128 * kKiB - 1;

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

// What can follow a field's name in a placeholder, in the order in which it is tried.
struct Part {
  absl::string_view suffix;
  absl::string_view (*of)(absl::string_view);
};
constexpr std::array<Part, 5> kParts = {{
    {"", [](absl::string_view value) { return value; }},
    {"/.", [](absl::string_view path) { return WithoutExtension(BaseName(path)); }},
    {"//", Folder},
    {"/", BaseName},
    {".", WithoutExtension},
}};

bool IsNumber(absl::string_view text) {
  return !text.empty() && absl::c_all_of(text, absl::ascii_isdigit);
}

// Returns what is between the braces that `text` begins with, if there are no others.
std::optional<absl::string_view> Braced(absl::string_view text) {
  if (!absl::ConsumePrefix(&text, "{")) return std::nullopt;
  const size_t end = text.find_first_of("{}");
  if (end == kNone || text[end] != '}') return std::nullopt;
  return text.substr(0, end);
}

bool IsLetter(char c) {
  return absl::ascii_isalnum(c) || c == '_' || c == '-' || !absl::ascii_isascii(c);
}

bool IsPlainName(absl::string_view name) {
  const auto fits = [](char c) { return IsLetter(c) || c == ' ' || c == '.'; };
  return !name.empty() && IsLetter(name.front()) && IsLetter(name.back()) &&
         absl::c_all_of(name, fits) && !absl::StrContains(name, "..");
}

// "Size" of "Size (MB)", "Size [m/s]", "Size ($)" or "Size %". Code has no space before a bracket.
absl::string_view WithoutUnit(absl::string_view name) {
  if (absl::ConsumeSuffix(&name, "%")) return absl::StripSuffix(name, " ");
  if (!absl::EndsWith(name, ")") && !absl::EndsWith(name, "]")) return name;
  const size_t begin = name.rfind(name.back() == ')' ? " (" : " [");
  if (begin == kNone) return name;
  const absl::string_view unit = name.substr(begin + 2, name.size() - begin - 3);
  const auto fits = [](char c) { return IsLetter(c) || absl::StrContains(" .%/^", c); };
  return absl::c_all_of(absl::StripSuffix(unit, "$"), fits) ? name.substr(0, begin) : name;
}

// Returns the field that `inside` must be meant as, or "" if it may be some language's braces.
absl::string_view ApparentField(absl::string_view inside) {
  for (const Part& part : kParts) {
    absl::string_view name = inside;
    if (absl::ConsumeSuffix(&name, part.suffix) && IsPlainName(WithoutUnit(name))) return name;
  }
  return "";
}

// Whether `inside` is the name but for two neighbouring bytes. That is how to tell a slip in a name
// which itself looks like code.
bool IsSlipFor(absl::string_view inside, absl::string_view name) {
  constexpr size_t kShortestName = 6;
  if (name.size() < kShortestName || IsPlainName(name)) return false;
  const std::string typed = FoldFieldName(inside);
  const std::string meant = FoldFieldName(name);
  const auto head = std::ranges::mismatch(typed, meant).in1 - typed.begin();
  const auto tail =
      std::mismatch(typed.rbegin(), typed.rend(), meant.rbegin(), meant.rend()).first -
      typed.rbegin();
  return static_cast<size_t>(head + tail) + 2 >= std::max(typed.size(), meant.size());
}

// Returns null if there is none.
absl::StatusOr<const CommandItem::Field*> FindField(const CommandItem& item,
                                                    absl::string_view name) {
  const std::string folded = FoldFieldName(name);
  for (const bool exact : {true, false}) {
    const CommandItem::Field* found = nullptr;
    for (const CommandItem::Field& field : item.fields) {
      if (field.name.size() != name.size()) continue;
      if (exact ? field.name != name : FoldFieldName(field.name) != folded) continue;
      if (std::exchange(found, &field) == nullptr) continue;
      return absl::InvalidArgumentError(absl::StrCat(
          "two fields are called `", name, "`; rename one, or give its place, as in {1}"));
    }
    if (found != nullptr) return found;
  }
  size_t place = 0;
  const bool known =
      IsNumber(name) && absl::SimpleAtoi(name, &place) && place >= 1 && place <= item.fields.size();
  return known ? &item.fields[place - 1] : nullptr;
}

absl::Status UnknownField(const CommandItem& item, absl::string_view inside) {
  constexpr size_t kMaxListBytes = 400;
  std::string known;
  for (size_t i = 0; i < item.fields.size() && known.size() <= kMaxListBytes; ++i) {
    const std::string& name = item.fields[i].name;
    absl::StrAppend(&known, " {", name.empty() ? absl::StrCat(i + 1) : name, "}");
  }
  const absl::string_view name = ApparentField(inside);
  return absl::InvalidArgumentError(
      absl::StrCat("there is no field {", name.empty() ? inside : name, "}, only",
                   ToUtf8(known, kMaxListBytes), "; for plain braces, write {{", inside, "}}"));
}

using Value = std::optional<std::string>;

// Returns the value of "{inside}", or nothing if that is no placeholder.
absl::StatusOr<Value> Evaluate(absl::string_view inside, const Bindings& bindings, bool fields) {
  if (inside == "#") return absl::StrCat(bindings.index + 1);
  if (inside == "%") return absl::StrCat(bindings.slot + 1);
  for (const Part& part : kParts) {
    if (inside == part.suffix) return std::string(part.of(bindings.item.text));
  }
  if (!fields || bindings.item.fields.empty()) return std::nullopt;
  for (const Part& part : kParts) {
    absl::string_view name = inside;
    if (!absl::ConsumeSuffix(&name, part.suffix)) continue;
    TOWLINE_ASSIGN_OR_RETURN(const CommandItem::Field* field, FindField(bindings.item, name));
    if (field != nullptr) return std::string(part.of(field->value));
  }
  const auto is_meant = [inside](const auto& field) { return IsSlipFor(inside, field.name); };
  if (ApparentField(inside).empty() && absl::c_none_of(bindings.item.fields, is_meant)) {
    return std::nullopt;
  }
  return UnknownField(bindings.item, inside);
}

absl::Status CheckValue(absl::string_view value) {
  if (value.size() > kMaxValueBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the item is over the ", kMaxValueBytes, " bytes that an argument can have"));
  }
  return absl::StrContains(value, '\0')
             ? absl::InvalidArgumentError("the item holds a NUL byte, which no argument can")
             : absl::OkStatus();
}

// Text with a kHole for each of its placeholders, and their values.
struct Template {
  std::string text;
  std::vector<std::string> values;
  std::vector<std::string> placeholders;  // Without their braces.
};

absl::StatusOr<Template> Parse(absl::string_view text, const Bindings& bindings, bool script) {
  if (absl::StrContains(text, kHole)) {
    return absl::InvalidArgumentError("a command's words and paths cannot hold NUL");
  }
  Template parsed;
  for (size_t at = 0; at < text.size();) {
    const absl::string_view rest = text.substr(at);
    const bool after_dollar = at > 0 && text[at - 1] == '$';
    if (const auto inside = Braced(rest); inside && (!script || !after_dollar || inside->empty())) {
      TOWLINE_ASSIGN_OR_RETURN(Value value, Evaluate(*inside, bindings, !after_dollar));
      if (value.has_value()) {
        TOWLINE_RETURN_IF_ERROR(CheckValue(*value));
        parsed.text += kHole;
        parsed.values.push_back(*std::move(value));
        parsed.placeholders.emplace_back(*inside);
        at += inside->size() + 2;
        continue;
      }
    } else if (const auto inner = rest[0] == '{' ? Braced(rest.substr(1)) : std::nullopt;
               inner && absl::StartsWith(rest.substr(inner->size() + 3), "}")) {
      const absl::StatusOr<Value> value = Evaluate(*inner, bindings, /*fields=*/true);
      if (!value.ok() || value->has_value()) {
        absl::StrAppend(&parsed.text, "{", *inner, "}");
        at += inner->size() + 4;
        continue;
      }
    }
    parsed.text += text[at++];
  }
  return parsed;
}

std::string Fill(const Template& parsed) {
  std::string word;
  auto value = parsed.values.begin();
  for (const char c : parsed.text) {
    if (c == kHole) {
      word += *value++;
    } else {
      word += c;
    }
  }
  return word;
}

bool IsReadable(absl::string_view text) {
  return IsUtf8(text) && absl::c_none_of(text, absl::ascii_iscntrl);
}

std::string QuoteWord(absl::string_view word) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("%+,-./:=@_", c);
  };
  if (!word.empty() && absl::c_all_of(word, is_plain)) return std::string(word);
  if (IsReadable(word)) {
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

absl::StatusOr<Template> ParseScript(const v1::Command& command, const Bindings& bindings) {
  const std::string script = absl::StrJoin(command.argv(), " ");
  if (command.literal()) return Template{script};
  TOWLINE_ASSIGN_OR_RETURN(Template parsed, Parse(script, bindings, /*script=*/true));
  if (!parsed.values.empty()) return parsed;

  TOWLINE_RETURN_IF_ERROR(CheckValue(bindings.item.text));
  absl::StripTrailingAsciiWhitespace(&parsed.text);
  parsed.text += {' ', kHole};
  parsed.values = {bindings.item.text};
  parsed.placeholders = {""};
  TOWLINE_ASSIGN_OR_RETURN(const FilledScript trial,
                           internal::FillScript(parsed.text, [](size_t, Quoting) { return ""; }));
  if (trial.ends_with_argument) return parsed;
  return absl::InvalidArgumentError(
      "the script does not end in a command that the item can follow; put {} where it belongs");
}

// The holes that are the whole value of an option which names an output, and a file in `folder`.
std::vector<size_t> OutputHoles(const Template& line, const std::string& folder) {
  constexpr std::array kOptions = {" -o ",       " --out ",     " --out=",     " --output ",
                                   " --output=", " --outfile ", " --outfile=", " of="};
  const std::vector<absl::string_view> parts = absl::StrSplit(line.text, kHole);
  std::vector<size_t> holes;
  for (size_t hole = 0; hole + 1 < parts.size(); ++hole) {
    const absl::string_view before = absl::StripSuffix(parts[hole], "\"");
    const absl::string_view after = absl::StripPrefix(parts[hole + 1], "\"");
    const auto precedes = [before](const char* option) { return absl::EndsWith(before, option); };
    const bool ends_word =
        after.empty() ? hole + 2 == parts.size() : absl::StrContains(" \t\n;|&)", after[0]);
    if (ends_word && absl::c_any_of(kOptions, precedes) &&
        StatFile(folder, line.values[hole]).kind() == v1::FileState::KIND_FILE)
      holes.push_back(hole);
  }
  return holes;
}

// Without an extension, `tool {} > {.}` would empty the file before the tool has read it.
absl::Status CheckOverwrites(const Template& script, const std::vector<size_t>& overwritten) {
  for (const size_t output : overwritten) {
    for (size_t input = 0; input < script.values.size(); ++input) {
      const auto makes_output = [&](const Part& part) {
        return !part.suffix.empty() &&
               script.placeholders[output] == absl::StrCat(script.placeholders[input], part.suffix);
      };
      if (script.values[input] != script.values[output] || absl::c_none_of(kParts, makes_output)) {
        continue;
      }
      return absl::InvalidArgumentError(absl::StrCat(
          "the output {", script.placeholders[output], "} would overwrite ",
          ToUtf8(QuoteWord(script.values[input]), 200), ", which is also {",
          script.placeholders[input], "}; leave this item out, or give the output another name"));
    }
  }
  return absl::OkStatus();
}

// The values reach the shell as arguments, and the script as variables. So even a mistake about
// the quoting around a hole could not make a value run.
absl::StatusOr<std::vector<std::string>> ShellArguments(const Template& script) {
  absl::Status status;
  const auto variable = [&](size_t hole, Quoting quoting) {
    const std::string name = absl::StrCat("towline_", hole + 1);
    if (quoting == Quoting::kArithmetic) {
      // The shell would evaluate anything else as an expression.
      if (const std::string& value = script.values[hole];
          !IsNumber(absl::StripPrefix(value, "-"))) {
        status = absl::InvalidArgumentError(
            absl::StrCat("a placeholder in $((...)) must be a whole number, not ",
                         ToUtf8(QuoteWord(value), 80)));
      }
      return absl::StrCat("${", name, "}");
    }
    // This is one word inside double quotes, outside them, and in a here-document.
    const std::string word = absl::StrCat("${", name, "+\"$", name, "\"}");
    return quoting == Quoting::kSingle ? absl::StrCat("'", word, "'") : word;
  };
  TOWLINE_ASSIGN_OR_RETURN(const FilledScript filled, internal::FillScript(script.text, variable));
  TOWLINE_RETURN_IF_ERROR(status);
  TOWLINE_RETURN_IF_ERROR(CheckOverwrites(script, filled.overwritten_holes));
  TOWLINE_ASSIGN_OR_RETURN(const std::string guarded, internal::GuardPipes(filled.text));

  std::string text;
  for (size_t i = 1; i <= script.values.size(); ++i) {
    absl::StrAppend(&text, "towline_", i, "=${", i, "}; ");
  }
  absl::StrAppend(&text, text.empty() ? "" : "set --; ", guarded);
  std::vector<std::string> argv = {"/bin/sh", "-c", std::move(text), "sh"};
  argv.insert(argv.end(), script.values.begin(), script.values.end());
  return argv;
}

// Returns the script with its values written out, or "" if that would not be one faithful line.
std::string ReadableScript(const Template& script) {
  bool faithful = true;
  const auto spell = [&](size_t hole, Quoting quoting) {
    const std::string& value = script.values[hole];
    faithful &= quoting != Quoting::kText;
    if (quoting == Quoting::kSingle) return absl::StrReplaceAll(value, {{"'", "'\\''"}});
    if (quoting != Quoting::kDouble) return QuoteWord(value);
    return absl::StrReplaceAll(value, {{"\\", "\\\\"}, {"$", "\\$"}, {"`", "\\`"}, {"\"", "\\\""}});
  };
  absl::StatusOr<FilledScript> filled = internal::FillScript(script.text, spell);
  return filled.ok() && faithful && IsReadable(filled->text) ? std::move(filled->text) : "";
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExpandCommand(const v1::Command& command,
                                                       const Bindings& bindings) {
  if (command.shell()) {
    TOWLINE_ASSIGN_OR_RETURN(const Template script, ParseScript(command, bindings));
    TOWLINE_RETURN_IF_ERROR(CheckOverwrites(script, OutputHoles(script, command.folder())));
    return ShellArguments(script);
  }
  std::vector<std::string> argv(command.argv().begin(), command.argv().end());
  if (command.literal()) return argv;
  Template line;
  for (std::string& word : argv) {
    TOWLINE_ASSIGN_OR_RETURN(Template parsed, Parse(word, bindings, /*script=*/false));
    word = Fill(parsed);
    absl::StrAppend(&line.text, " ", parsed.text);
    absl::c_move(parsed.values, std::back_inserter(line.values));
    absl::c_move(parsed.placeholders, std::back_inserter(line.placeholders));
  }
  TOWLINE_RETURN_IF_ERROR(CheckOverwrites(line, OutputHoles(line, command.folder())));
  if (!line.values.empty()) return argv;
  TOWLINE_RETURN_IF_ERROR(CheckValue(bindings.item.text));
  argv.push_back(bindings.item.text);
  return argv;
}

absl::StatusOr<std::string> DescribeCommand(const v1::Command& command, const Bindings& bindings) {
  TOWLINE_ASSIGN_OR_RETURN(const std::vector<std::string> argv, ExpandCommand(command, bindings));
  if (command.shell()) {
    TOWLINE_ASSIGN_OR_RETURN(const Template script, ParseScript(command, bindings));
    if (std::string line = ReadableScript(script); !line.empty()) return line;
  }
  return QuoteCommand(argv);
}

absl::StatusOr<std::string> ExpandWord(absl::string_view word, const Bindings& bindings) {
  TOWLINE_ASSIGN_OR_RETURN(const Template parsed, Parse(word, bindings, /*script=*/false));
  return Fill(parsed);
}

bool HasPlaceholder(absl::string_view word, bool has_fields) {
  CommandItem item;
  if (has_fields) item.fields.emplace_back();
  const absl::StatusOr<Template> parsed = Parse(word, {item}, /*script=*/false);
  return !parsed.ok() || !parsed->values.empty();
}

void FieldNames::Add(absl::string_view word) {
  for (size_t at = word.find('{'); at != kNone; at = word.find('{', at + 1)) {
    const std::optional<absl::string_view> inside = Braced(word.substr(at));
    if (!inside.has_value()) continue;
    const char before = at == 0 ? ' ' : word[at - 1];
    const bool escaped =
        before == '{' && absl::StartsWith(word.substr(at + inside->size() + 2), "}");
    if (before == '$' || escaped) continue;
    if (const absl::string_view name = ApparentField(*inside); !name.empty()) {
      if (!IsNumber(name) && !absl::c_linear_search(required, name)) required.emplace_back(name);
    } else if (absl::c_any_of(*inside, IsLetter)) {
      for (const Part& part : kParts) {
        absl::string_view stem = *inside;
        if (absl::ConsumeSuffix(&stem, part.suffix)) possible.emplace_back(stem);
      }
    }
  }
}

std::string FoldFieldName(absl::string_view name) {
  std::string folded(name);
  for (char& c : folded) c = c == ' ' || c == '-' ? '_' : absl::ascii_tolower(c);
  return folded;
}

std::string QuoteCommand(const std::vector<std::string>& argv) {
  return absl::StrJoin(
      argv, " ", [](std::string* out, const std::string& word) { out->append(QuoteWord(word)); });
}

}  // namespace towline
