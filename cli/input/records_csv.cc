// Finds a table's delimiter and header. Until they are known, the input is read with every likely
// delimiter at once.

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "cli/input/csv_rows.h"
#include "cli/input/csv_table.h"
#include "cli/input/items.h"
#include "cli/input/record_formats.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::cli {
namespace {

constexpr absl::string_view kDelimiters = ",;\t|";

// How far it looks for a header with the required names, and how far for a delimiter without them.
constexpr size_t kSearchRows = 64;
constexpr size_t kSampleRows = 16;

// How far it looks for a fuller header, below a row that has the names but may be a title.
constexpr size_t kRowsBelowTitle = 4;

// The beginning of the input, under one delimiter.
struct Reading {
  Reading(char delimiter, bool quoting) : parser(delimiter, quoting) {}

  size_t first_width() const { return rows.empty() ? 0 : rows[0].cells.size(); }

  CsvRows parser;
  std::vector<CsvRow> rows;
};

// The most common number of cells, and in how many rows.
struct Shape {
  size_t rows = 0;
  size_t columns = 0;

  auto operator<=>(const Shape&) const = default;
};

// A single column is what any wrong delimiter gives, so it counts only if nothing else fits.
Shape ShapeOf(const std::vector<CsvRow>& rows) {
  std::map<size_t, size_t> counts;
  for (const CsvRow& row : rows) ++counts[row.cells.size()];
  Shape shape;
  for (const auto& [columns, count] : counts) {
    if (columns > 1) shape = std::max(shape, {count, columns});
  }
  return shape.rows > 1 && 2 * shape.rows >= rows.size() ? shape : Shape();
}

// What speaks for a delimiter, the strongest first.
struct Evidence {
  size_t names = 0;           // How many of the command's names the first row has.
  bool is_even = false;       // It makes several columns, and all rows fit the first.
  bool pairs_quotes = false;  // Also, it leaves no quote inside a cell.

  auto operator<=>(const Evidence&) const = default;
};

size_t CountNames(const CsvRow& row, const std::vector<std::string>& names) {
  return absl::c_count_if(
      names, [&row](const std::string& name) { return ColumnOf(row, name) < row.cells.size(); });
}

// Under a wrong delimiter, a whole line could equal a shell's "{a,b}".
size_t CountPossibleNames(const CsvRow& row, const FieldNames& names) {
  return row.cells.size() > 1 ? CountNames(row, names.possible) : 0;
}

// A table that was saved with its row numbers has no name for them.
size_t CountHeadings(const CsvRow& row) { return row.filled() + (row.cells[0].empty() ? 1 : 0); }

bool IsTitleAbove(const CsvRow& header, const CsvRow& row) {
  return row.problem.empty() &&
         (row.filled() == 1 ? header.filled() > 1 : row.cells.size() < header.used());
}

std::string ListCells(const CsvRow& row) {
  const auto add = [](std::string* out, const CsvCell& cell) { out->append(cell.text); };
  return ToUtf8(absl::StrJoin(row.cells, ", ", add), 300);
}

std::string DelimiterName(const Reading& reading) {
  const char delimiter = reading.parser.delimiter();
  return delimiter == '\t' ? "tab" : std::string{'\'', delimiter, '\''};
}

class CsvFormat final : public LineFormat {
 public:
  CsvFormat(RecordOptions options, RecordSink sink)
      : options_(std::move(options)), sink_(std::move(sink)) {
    ReadWith(options_.delimiter.has_value() ? absl::string_view(&*options_.delimiter, 1)
                                            : kDelimiters);
  }

  absl::Status Add(const InputLine& line) override;
  absl::Status Finish() override;

 private:
  // A row that has the names which the command uses.
  struct Match {
    Reading* reading;
    size_t place;
    std::tuple<size_t, size_t, size_t> fullness;  // Possible names, filled cells, cells.
  };

  void ReadWith(absl::string_view delimiters) {
    readings_.clear();
    for (const char delimiter : delimiters) {
      readings_.emplace_back(delimiter, options_.quoting.value_or(true));
    }
  }

  bool by_names() const {
    return !options_.header_line.has_value() &&
           !(options_.names.required.empty() && options_.names.possible.empty());
  }

  bool awaits_header_line() const {
    return options_.header_line.value_or(0) > 0 && !has_header_line_;
  }

  bool HasValues(absl::string_view line) const;
  absl::Status RefuseHeaderLine(absl::string_view problem) const;
  void Consider(Reading& reading);
  bool HasSeenEnough() const;
  Evidence EvidenceFor(const Reading& reading) const;
  absl::Status Settle();
  absl::Status CheckNames(const CsvRow& header) const;
  absl::Status Begin(Reading& reading, std::optional<size_t> header);

  const RecordOptions options_;
  const RecordSink sink_;

  std::list<Reading> readings_;  // Only one, once the table has begun.
  size_t bytes_ahead_ = 0;
  bool has_text_ = false;         // Some line so far was not blank.
  bool has_header_line_ = false;  // The line that the options name has come, and has values.
  std::optional<Match> match_;    // The fullest so far.
  std::optional<CsvTable> table_;
};

absl::Status CsvFormat::Add(const InputLine& line) {
  if (table_.has_value()) {
    std::optional<CsvRow> row = readings_.front().parser.Add(line);
    return row.has_value() ? table_->Add(*std::move(row)) : absl::OkStatus();
  }
  // Excel takes this first line for the choice of a delimiter.
  if (line.number == 1 && line.text.size() == 5 && absl::StartsWithIgnoreCase(line.text, "sep=")) {
    if (!options_.delimiter.has_value()) ReadWith(line.text.substr(4));
    return absl::OkStatus();
  }
  has_text_ |= !absl::StripAsciiWhitespace(line.text).empty();
  if (line.number == options_.header_line) has_header_line_ = HasValues(line.text);
  if (awaits_header_line()) {
    if (line.number < options_.header_line || !has_text_) return absl::OkStatus();
    return RefuseHeaderLine("has no column names");
  }
  bytes_ahead_ += line.text.size();
  for (Reading& reading : readings_) {
    std::optional<CsvRow> row = reading.parser.Add(line);
    if (!row.has_value()) continue;
    reading.rows.push_back(*std::move(row));
    if (by_names()) Consider(reading);
  }
  return HasSeenEnough() ? Settle() : absl::OkStatus();
}

absl::Status CsvFormat::Finish() {
  if (table_.has_value()) {
    std::optional<CsvRow> row = readings_.front().parser.Finish();
    return row.has_value() ? table_->Add(*std::move(row)) : absl::OkStatus();
  }
  if (awaits_header_line() && has_text_) return RefuseHeaderLine("does not exist");
  for (Reading& reading : readings_) {
    if (auto row = reading.parser.Finish()) reading.rows.push_back(*std::move(row));
  }
  return Settle();
}

bool CsvFormat::HasValues(absl::string_view line) const {
  std::string filler = " \t";
  for (const Reading& reading : readings_) filler += reading.parser.delimiter();
  return absl::StrReplaceAll(line, {{"\"\"", ""}}).find_first_not_of(filler) != std::string::npos;
}

absl::Status CsvFormat::RefuseHeaderLine(absl::string_view problem) const {
  return BadLine(
      options_.header_line.value_or(0),
      absl::StrCat(
          problem,
          "; give --header-line the header's line, counting blank ones too, or give --no-header"));
}

// Weighs the latest row of a reading as the header.
void CsvFormat::Consider(Reading& reading) {
  const CsvRow& row = reading.rows.back();
  const FieldNames& names = options_.names;
  if (!row.problem.empty() || CountNames(row, names.required) < names.required.size()) return;
  const size_t possible = CountPossibleNames(row, names);
  if (names.required.empty() && possible == 0) return;
  const Match match = {
      &reading, reading.rows.size() - 1, {possible, row.filled(), row.cells.size()}};
  if (!match_.has_value() || match.fullness > match_->fullness) match_ = match;
}

bool CsvFormat::HasSeenEnough() const {
  size_t most_rows = 0;
  size_t splitters = 0;  // The delimiters that split the first row, or may yet.
  for (const Reading& reading : readings_) {
    most_rows = std::max(most_rows, reading.rows.size());
    if (reading.rows.empty() || reading.first_width() > 1) ++splitters;
  }
  if (most_rows == 0) return false;
  if (bytes_ahead_ > kMaxItemBytes) return true;
  if (match_.has_value()) {
    const std::vector<CsvRow>& rows = match_->reading->rows;
    const CsvRow& row = rows[match_->place];
    return (row.filled() > 1 && CountHeadings(row) == row.cells.size()) ||
           rows.size() - match_->place > kRowsBelowTitle;
  }
  if (by_names()) return most_rows >= kSearchRows;
  return most_rows >= kSampleRows || readings_.size() == 1 ||
         (options_.header_line != 0U && splitters <= 1);
}

Evidence CsvFormat::EvidenceFor(const Reading& reading) const {
  Evidence evidence;
  if (reading.rows.empty()) return evidence;
  const CsvRow& first = reading.rows[0];
  if (options_.header_line.value_or(0) > 0) {
    evidence.names =
        CountNames(first, options_.names.required) + CountPossibleNames(first, options_.names);
  }
  const auto fits = [&first](const CsvRow& row) { return FitsBelow(first, row); };
  evidence.is_even = first.cells.size() > 1 && absl::c_all_of(reading.rows, fits);
  evidence.pairs_quotes =
      evidence.is_even && std::ranges::none_of(reading.rows, &CsvRow::has_bare_quote);
  return evidence;
}

// Decides by the rows that there are.
absl::Status CsvFormat::Settle() {
  if (match_.has_value()) return Begin(*match_->reading, match_->place);
  const bool has_header = options_.header_line != 0U;
  Reading& best = *std::ranges::max_element(readings_, {}, [&](const Reading& each) {
    // A header that a delimiter does not split rules it out, whatever the rows below it hold.
    const bool ruled_out = options_.header_line.value_or(0) > 0 && each.first_width() <= 1;
    // No width at all means trouble with quotes, which one wide column would only hide.
    return std::tuple(EvidenceFor(each), ruled_out ? Shape() : ShapeOf(each.rows),
                      each.first_width() != 1, each.first_width());
  });
  if (best.rows.empty()) {
    const auto other = absl::c_find_if(readings_, [](auto& each) { return !each.rows.empty(); });
    if (other == readings_.end()) return absl::OkStatus();
    return BadLine(other->rows[0].line,
                   "opens a quote that goes on for many lines; give --delimiter, or --quotes text "
                   "if quotes are plain text");
  }
  const CsvRow& first = best.rows[0];
  if (!first.problem.empty()) return BadLine(first.line, first.problem);

  if (!options_.header_line.has_value()) {
    // The fullest row is the likeliest header, in which the user will see the name's mistake.
    TOWLINE_RETURN_IF_ERROR(CheckNames(*std::ranges::max_element(best.rows, {}, &CsvRow::filled)));
    return BadLine(
        first.line,
        absl::StrCat("(", ListCells(first), ") may be a header or an item; give ", "--header-line ",
                     first.line, " or --no-header, or use a field by its {name}"));
  }
  if (has_header) TOWLINE_RETURN_IF_ERROR(CheckNames(first));
  const Evidence evidence = EvidenceFor(best);
  for (const Reading& other : readings_) {
    if (&other == &best || !evidence.is_even || EvidenceFor(other) != evidence) continue;
    return BadLine(first.line,
                   absl::StrCat("can be split in two ways; give --delimiter ", DelimiterName(best),
                                " or --delimiter ", DelimiterName(other)));
  }
  return Begin(best, has_header ? std::optional<size_t>(0) : std::nullopt);
}

absl::Status CsvFormat::CheckNames(const CsvRow& header) const {
  for (const std::string& name : options_.names.required) {
    if (ColumnOf(header, name) < header.cells.size()) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("there is no field {", name, "}: the header in line ", header.line, " has ",
                     ListCells(header), "; for plain braces, write {{", name, "}}"));
  }
  return absl::OkStatus();
}

absl::Status CsvFormat::Begin(Reading& reading, std::optional<size_t> header) {
  std::vector<CsvRow> rows = std::move(reading.rows);
  readings_.remove_if([&reading](const Reading& other) { return &other != &reading; });
  const CsvRow& first = rows[header.value_or(0)];
  for (size_t place = 0; place < header.value_or(0); ++place) {
    if (IsTitleAbove(first, rows[place])) continue;
    return BadLine(rows[place].line,
                   absl::StrCat("is above the header, but may be an item; move it down, or give "
                                "--header-line ",
                                first.line, " to leave out all above that line"));
  }
  if (header.value_or(0) > 0) {
    options_.on_doubt(
        BadLine(first.line, "is the header, so all above it is a title, and is not run"));
  }
  table_.emplace(options_, sink_, reading.parser.delimiter(), first, header.has_value());
  TOWLINE_RETURN_IF_ERROR(table_->CheckHeader());
  for (size_t place = header.has_value() ? *header + 1 : 0; place < rows.size(); ++place) {
    TOWLINE_RETURN_IF_ERROR(table_->Add(std::move(rows[place])));
  }
  return absl::OkStatus();
}

}  // namespace

std::unique_ptr<LineFormat> MakeCsvFormat(const RecordOptions& options, RecordSink sink) {
  return std::make_unique<CsvFormat>(options, std::move(sink));
}

}  // namespace towline::cli
