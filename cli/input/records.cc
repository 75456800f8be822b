#include "cli/input/records.h"

#include <unistd.h>

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "cli/input/items.h"
#include "cli/input/record_formats.h"
#include "cli/shell/terminal.h"
#include "common/decoder.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::cli {
namespace {

using Format = RecordOptions::Format;

constexpr uint64_t kPointsPerFlush = 1024;

bool IsBlank(absl::string_view line) { return absl::StripAsciiWhitespace(line).empty(); }

// Unlike a JSON library, this leaves alone a parameter's bytes that are not UTF-8.
void AppendJsonString(absl::string_view text, std::string& out) {
  out += '"';
  for (const char c : text) {
    if (c == '"' || c == '\\') out += '\\';
    if (absl::ascii_iscntrl(c)) {
      absl::StrAppendFormat(&out, "\\u%04x", c);
    } else {
      out += c;
    }
  }
  out += '"';
}

class Parser final : public RecordParser {
 public:
  Parser(const RecordOptions& options, RecordSink sink)
      : options_(options),
        sink_(std::move(sink)),
        csv_(options.format == Format::kCsv ? MakeCsvFormat(options, sink_) : nullptr),
        lines_(
            options.format == Format::kNul ? Separator::kNul : Separator::kEveryLine,
            [this](std::string line) { return OnLine(std::move(line), lines_.number()); },
            options.encoding) {}

  absl::Status Add(absl::string_view piece) override { return lines_.Add(piece); }

  absl::Status Finish() override {
    TOWLINE_RETURN_IF_ERROR(lines_.Finish());
    return csv_ == nullptr ? absl::OkStatus() : csv_->Finish();
  }

 private:
  absl::Status OnLine(std::string line, uint64_t number) {
    if (options_.format == Format::kNul) return sink_({.text = std::move(line)});
    // A line may be a file's name, which is any bytes. Here they would be another encoding.
    if (options_.has_fields() && !IsUtf8(line)) {
      return BadLine(number,
                     "is not UTF-8; save the file as UTF-8, or name its encoding, as in "
                     "--encoding CP1252 (western), CP1251 (Cyrillic) or CP932 (Japanese)");
    }
    if (csv_ != nullptr) return csv_->Add({line, number, lines_.break_before()});
    if (IsBlank(line)) return absl::OkStatus();
    if (options_.format == Format::kJsonLines) {
      TOWLINE_ASSIGN_OR_RETURN(CommandItem item, ParseJsonLine(std::move(line), number));
      return sink_(std::move(item));
    }
    if (absl::ascii_isblank(line.back()) && !std::exchange(doubted_, true)) {
      options_.on_doubt(BadLine(number, "ends with a space or tab, which stays in the item"));
    }
    return sink_({.text = std::move(line), .line = number});
  }

  const RecordOptions options_;
  const RecordSink sink_;
  const std::unique_ptr<LineFormat> csv_;
  ItemSplitter lines_;
  bool doubted_ = false;
};

absl::Status ReadGrid(const std::vector<RecordOptions::Parameter>& parameters,
                      const RecordSink& sink, const std::function<absl::Status()>& flush) {
  std::vector<size_t> choice(parameters.size());
  for (uint64_t count = 1;; ++count) {
    std::vector<CommandItem::Field> fields;
    fields.reserve(parameters.size());
    for (size_t i = 0; i < parameters.size(); ++i) {
      fields.push_back({parameters[i].name, parameters[i].values[choice[i]]});
    }
    TOWLINE_RETURN_IF_ERROR(sink(MakeRecord(std::move(fields), 0)));
    if (count % kPointsPerFlush == 0) TOWLINE_RETURN_IF_ERROR(flush());
    size_t i = parameters.size();
    for (; i > 0 && ++choice[i - 1] == parameters[i - 1].values.size(); --i) choice[i - 1] = 0;
    if (i == 0) return absl::OkStatus();
  }
}

absl::StatusOr<RecordOptions::Parameter> ParseParameter(const std::string& text) {
  const auto assignment = SplitAssignment(text);
  if (!assignment.ok() || assignment->second.empty() ||
      assignment->first.find_first_of("{}") != std::string::npos) {
    return absl::InvalidArgumentError(
        absl::StrCat("--param `", text, "`: expected NAME=VALUE,VALUE,..."));
  }
  RecordOptions::Parameter parameter = {assignment->first, {""}};
  for (absl::string_view rest = assignment->second; !rest.empty();) {
    if (absl::ConsumePrefix(&rest, ",")) {
      parameter.values.emplace_back();
      continue;
    }
    if (absl::StartsWith(rest, "\\,")) rest.remove_prefix(1);
    parameter.values.back() += rest.front();
    rest.remove_prefix(1);
  }
  return parameter;
}

absl::StatusOr<char> ParseDelimiter(const std::string& text) {
  if (text == "tab" || text == "\\t") return '\t';
  if (text.size() == 1 && absl::ascii_isascii(text[0]) && !absl::StrContains("\"\r\n", text[0])) {
    return text[0];
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--delimiter `", text, "`: expected one ASCII character, or `tab`"));
}

// Items are read on a thread of their own, which must not use Note.
void WriteDoubt(const absl::Status& doubt) {
  const std::string line = absl::StrCat(CanShowProgress() ? "\r\x1b[K" : "",
                                        "towline: ", Printable(doubt.message()), "\n");
  WriteAll(STDERR_FILENO, line).IgnoreError();
}

}  // namespace

CommandItem MakeRecord(std::vector<CommandItem::Field> fields, uint64_t line) {
  if (fields.size() == 1) return {fields[0].value, std::move(fields), line};
  const bool named = absl::c_any_of(fields, [](const auto& field) { return !field.name.empty(); });
  std::string text;
  for (size_t i = 0; i < fields.size(); ++i) {
    text += i > 0 ? ',' : named ? '{' : '[';
    if (named) {
      AppendJsonString(fields[i].name.empty() ? absl::StrCat(i + 1) : fields[i].name, text);
      text += ':';
    }
    AppendJsonString(fields[i].value, text);
  }
  text += named ? '}' : ']';
  return {std::move(text), std::move(fields), line};
}

void RecordFlags::Declare(Flags& flags) {
  flags.Switch("--csv", csv_, "Items are the rows of a table: {NAME} or {1} is a field");
  flags.Value("--delimiter", "CHAR", delimiter_, "What separates its fields (found out)");
  flags.Value("--header-line", "N", header_line_, "The line of its column names (found by {NAME})");
  flags.Switch("--no-header", header_, "It has no column names", false);
  flags.Value("--repeated-header", "HOW", repeated_header_, "A row like the header: skip or keep");
  flags.Value("--quotes", "csv|text", quotes_, "Its quotes enclose values, or are plain text");
  flags.Value("--spaces", "keep|trim", spaces_, "What becomes of spaces around its values");
  flags.Switch("--jsonl", json_lines_, "Items are JSON objects, one to a line");
  flags.Value("--param", "NAME=A,B", parameters_, "Items are all combinations; repeatable");
  flags.Value("--encoding", "NAME", encoding_, "That of stdin, such as CP1252 (UTF-8)");
}

absl::StatusOr<RecordOptions> RecordFlags::MakeOptions(bool nul) const {
  if (absl::c_count(std::vector{csv_, json_lines_, !parameters_.empty()}, true) > 1) {
    return absl::InvalidArgumentError("give only one of --csv, --jsonl and --param");
  }
  if (!csv_ && (!delimiter_.empty() || header_line_.has_value() || !header_ ||
                !repeated_header_.empty() || !quotes_.empty() || !spaces_.empty())) {
    return absl::InvalidArgumentError(
        "--delimiter, --header-line, --no-header, --repeated-header, --quotes and --spaces need "
        "--csv");
  }
  if (header_line_.has_value() && (!header_ || *header_line_ == 0)) {
    return absl::InvalidArgumentError("give --header-line with a number from 1, or --no-header");
  }
  RecordOptions options = {.format = nul ? Format::kNul : Format::kLines,
                           .encoding = encoding_,
                           .header_line = header_ ? header_line_ : 0,
                           .on_doubt = WriteDoubt};
  if (csv_) options.format = Format::kCsv;
  if (json_lines_) options.format = Format::kJsonLines;
  if (!delimiter_.empty()) {
    TOWLINE_ASSIGN_OR_RETURN(options.delimiter, ParseDelimiter(delimiter_));
  }
  TOWLINE_ASSIGN_OR_RETURN(options.quoting, ParseChoice("--quotes", quotes_, "csv", "text"));
  TOWLINE_ASSIGN_OR_RETURN(options.trim, ParseChoice("--spaces", spaces_, "trim", "keep"));
  TOWLINE_ASSIGN_OR_RETURN(options.skip_repeated_header,
                           ParseChoice("--repeated-header", repeated_header_, "skip", "keep"));
  if (!encoding_.empty()) TOWLINE_RETURN_IF_ERROR(Decoder::Create(encoding_).status());
  for (const std::string& text : parameters_) {
    TOWLINE_ASSIGN_OR_RETURN(RecordOptions::Parameter parameter, ParseParameter(text));
    if (absl::c_any_of(options.parameters, [&](auto& old) { return old.name == parameter.name; })) {
      return absl::InvalidArgumentError(absl::StrCat(
          "--param ", parameter.name, " is given twice; list its values once, with commas"));
    }
    options.format = Format::kGrid;
    options.parameters.push_back(std::move(parameter));
  }
  return options;
}

std::unique_ptr<RecordParser> RecordParser::Create(const RecordOptions& options, RecordSink sink) {
  return std::make_unique<Parser>(options, std::move(sink));
}

absl::Status ReadRecords(const RecordOptions& options, const Latch& stop, const RecordSink& sink,
                         const std::function<absl::Status()>& flush) {
  const auto and_flush = [&flush](absl::Status status = absl::OkStatus()) {
    if (flush != nullptr) TOWLINE_RETURN_IF_ERROR(flush());
    return status;
  };
  if (!options.reads_stdin()) return and_flush(ReadGrid(options.parameters, sink, and_flush));
  Parser parser(options, sink);
  TOWLINE_RETURN_IF_ERROR(
      ReadStdin(stop, [&](absl::string_view piece) { return and_flush(parser.Add(piece)); }));
  return and_flush(parser.Finish());
}

// Stored groups are found by this, so it must never change.
std::string ItemIdentity(const CommandItem& item) {
  if (item.fields.empty()) return item.text;
  std::string identity;
  for (const CommandItem::Field& field : item.fields) {
    absl::StrAppend(&identity, field.name.size(), ":", FoldFieldName(field.name),
                    field.value.size(), ":", field.value);
  }
  return identity;
}

}  // namespace towline::cli
