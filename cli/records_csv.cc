// Tables as spreadsheets save them. Until the header is found, the input is read with every likely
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
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "cli/csv_rows.h"
#include "cli/items.h"
#include "cli/record_formats.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::cli {
namespace {

constexpr absl::string_view kDelimiters = ",;\t|";

// How far it looks for a header with the required names, and how far to guess one without.
constexpr size_t kSearchRows = 64;
constexpr size_t kSampleRows = 16;

// How far it looks for a fuller header, below a row that has the names but may be a title.
constexpr size_t kRowsBelowTitle = 4;

// The beginning of the input, under one delimiter.
struct Reading {
  explicit Reading(char delimiter) : parser(delimiter) {}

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

std::string NameOf(absl::string_view cell) { return std::string(absl::StripAsciiWhitespace(cell)); }

// Returns the column with this name, or the number of columns.
size_t ColumnOf(const CsvRow& header, const std::string& name) {
  const auto fits = [folded = FoldFieldName(name)](const std::string& cell) {
    return FoldFieldName(NameOf(cell)) == folded;
  };
  return absl::c_find_if(header.cells, fits) - header.cells.begin();
}

size_t CountNames(const CsvRow& row, const std::vector<std::string>& names) {
  return absl::c_count_if(
      names, [&row](const std::string& name) { return ColumnOf(row, name) < row.cells.size(); });
}

// A table that was saved with its row numbers has no name for them.
size_t CountHeadings(const CsvRow& row) { return row.filled() + (row.cells[0].empty() ? 1 : 0); }

bool IsNumber(const std::string& cell) {
  double number = 0;
  return absl::c_any_of(cell, absl::ascii_isdigit) &&
         absl::SimpleAtod(absl::StrReplaceAll(cell, {{",", "."}}), &number);
}

std::string ListCells(const std::vector<std::string>& cells) {
  return ToUtf8(absl::StrJoin(cells, ", "), 300);
}

// Returns the place of the first row that is no title, by how full the rows are.
absl::StatusOr<size_t> GuessHeader(const std::vector<CsvRow>& rows) {
  const size_t columns = ShapeOf(rows).columns;
  size_t fullest = 0;
  for (const CsvRow& row : rows) fullest = std::max(fullest, std::min(row.filled(), columns));
  for (size_t place = 0; place < rows.size(); ++place) {
    const CsvRow& row = rows[place];
    if (!row.problem.empty()) return BadLine(row.line, row.problem);
    const size_t names = CountHeadings(row);
    if (names < fullest && (row.cells.size() < columns || 2 * row.filled() <= fullest)) continue;
    if (names >= fullest && absl::c_none_of(row.cells, IsNumber)) return place;
    return BadLine(row.line, absl::StrCat("(", ListCells(row.cells),
                                          ") may or may not be the header; give --header-line N or "
                                          "--no-header, or use a field by its {name}"));
  }
  return 0;
}

class CsvFormat final : public LineFormat {
 public:
  CsvFormat(const RecordOptions& options, RecordSink sink)
      : options_(options), sink_(std::move(sink)) {
    for (const char delimiter : kDelimiters) readings_.emplace_back(delimiter);
    if (options.delimiter.has_value()) UseOnly(*options.delimiter);
  }

  absl::Status Add(std::string line, uint64_t number) override;
  absl::Status Finish() override;

 private:
  // A row that can be the header.
  struct Match {
    Reading* reading;
    size_t place;
    std::tuple<size_t, size_t, size_t> fullness;  // Possible names, filled cells, cells.
  };

  void UseOnly(char delimiter) {
    readings_.clear();
    readings_.emplace_back(delimiter);
  }

  bool by_names() const {
    return !options_.header_line.has_value() &&
           !(options_.names.required.empty() && options_.names.possible.empty());
  }

  void Consider(Reading& reading);
  absl::Status Search();
  absl::Status Settle();
  absl::Status Begin(Reading& reading, std::optional<size_t> header);
  absl::Status Emit(CsvRow row);
  void Doubt(const CsvRow& row);

  const RecordOptions options_;
  const RecordSink sink_;

  std::list<Reading> readings_;  // Only one, once the table has begun.
  size_t bytes_ahead_ = 0;
  std::optional<Match> match_;  // The fullest so far.
  bool begun_ = false;

  std::optional<CsvRow> header_;
  size_t named_columns_ = 0;
  std::vector<size_t> required_columns_;
  bool doubted_total_ = false;
  bool doubted_gap_ = false;
};

absl::Status CsvFormat::Add(std::string line, uint64_t number) {
  if (begun_) {
    std::optional<CsvRow> row = readings_.front().parser.Add(line, number);
    return row.has_value() ? Emit(*std::move(row)) : absl::OkStatus();
  }
  // Excel takes this first line for the choice of a delimiter.
  if (number == 1 && line.size() == 5 && absl::StartsWithIgnoreCase(line, "sep=")) {
    UseOnly(options_.delimiter.value_or(line.back()));
    return absl::OkStatus();
  }
  if (number < options_.header_line.value_or(0)) return absl::OkStatus();
  bytes_ahead_ += line.size();
  for (Reading& reading : readings_) {
    std::optional<CsvRow> row = reading.parser.Add(line, number);
    if (!row.has_value()) continue;
    reading.rows.push_back(*std::move(row));
    Consider(reading);
  }
  return Search();
}

absl::Status CsvFormat::Finish() {
  if (begun_) {
    std::optional<CsvRow> row = readings_.front().parser.Finish();
    return row.has_value() ? Emit(*std::move(row)) : absl::OkStatus();
  }
  for (Reading& reading : readings_) {
    if (auto row = reading.parser.Finish()) reading.rows.push_back(*std::move(row));
  }
  return Settle();
}

// Weighs the latest row of a reading as the header.
void CsvFormat::Consider(Reading& reading) {
  const CsvRow& row = reading.rows.back();
  const FieldNames& names = options_.names;
  const bool is_given = options_.header_line.value_or(0) > 0 && reading.rows.size() == 1;
  if (!is_given && !by_names()) return;
  if (!row.problem.empty() || CountNames(row, names.required) < names.required.size()) return;
  // Under a wrong delimiter, a whole line could equal a shell's "{a,b}".
  const size_t possible = row.cells.size() > 1 ? CountNames(row, names.possible) : 0;
  if (!is_given && names.required.empty() && possible == 0) return;
  const Match match = {
      &reading, reading.rows.size() - 1, {possible, row.filled(), row.cells.size()}};
  if (!match_.has_value() || match.fullness > match_->fullness) match_ = match;
}

// Begins the table if its header is known, or if there has been enough to see.
absl::Status CsvFormat::Search() {
  size_t most_rows = 0;
  for (const Reading& reading : readings_) most_rows = std::max(most_rows, reading.rows.size());
  bool enough = most_rows > 0 && bytes_ahead_ > kMaxItemBytes;
  if (match_.has_value()) {
    const std::vector<CsvRow>& rows = match_->reading->rows;
    const CsvRow& row = rows[match_->place];
    enough |= !by_names() || (row.filled() > 1 && CountHeadings(row) == row.cells.size()) ||
              rows.size() - match_->place > kRowsBelowTitle;
  } else {
    enough |= most_rows >= (by_names() ? kSearchRows : kSampleRows) ||
              (most_rows > 0 && options_.header_line == 0U && readings_.size() == 1);
  }
  return enough ? Settle() : absl::OkStatus();
}

// Decides by the rows that there are.
absl::Status CsvFormat::Settle() {
  if (match_.has_value()) return Begin(*match_->reading, match_->place);
  Reading& reading = *std::ranges::max_element(readings_, {}, [](const Reading& each) {
    return std::pair(ShapeOf(each.rows), each.rows.empty() ? 0 : each.rows[0].cells.size() + 1);
  });
  const std::vector<CsvRow>& rows = reading.rows;
  if (rows.empty()) return absl::OkStatus();
  if (options_.header_line == 0U) return Begin(reading, std::nullopt);

  const absl::StatusOr<size_t> guess = options_.header_line.has_value() ? 0 : GuessHeader(rows);
  const CsvRow& header = rows[guess.value_or(0)];
  if (!header.problem.empty()) return BadLine(header.line, header.problem);
  for (const std::string& name : options_.names.required) {
    if (ColumnOf(header, name) < header.cells.size()) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("there is no field {", name, "}: the header in line ", header.line, " has ",
                     ListCells(header.cells), "; for plain braces, write {{", name, "}}"));
  }
  TOWLINE_RETURN_IF_ERROR(guess.status());
  if (!options_.header_line.has_value()) {
    options_.on_doubt(BadLine(
        header.line,
        absl::StrCat("is taken for the header", *guess > 0 ? ", and all above it for a title" : "",
                     "; give --no-header if there is none, or --header-line ", header.line,
                     " if that is right")));
  }
  return Begin(reading, *guess);
}

absl::Status CsvFormat::Begin(Reading& reading, std::optional<size_t> header) {
  begun_ = true;
  std::vector<CsvRow> rows = std::move(reading.rows);
  readings_.remove_if([&reading](const Reading& other) { return &other != &reading; });
  if (header.has_value()) {
    header_ = std::move(rows[*header]);
    for (size_t column = 0; column < header_->cells.size(); ++column) {
      if (!header_->cells[column].empty()) named_columns_ = column + 1;
    }
    for (const std::string& name : options_.names.required) {
      required_columns_.push_back(ColumnOf(*header_, name));
    }
  }
  for (size_t place = header.has_value() ? *header + 1 : 0; place < rows.size(); ++place) {
    TOWLINE_RETURN_IF_ERROR(Emit(std::move(rows[place])));
  }
  return absl::OkStatus();
}

absl::Status CsvFormat::Emit(CsvRow row) {
  if (!row.problem.empty()) return BadLine(row.line, row.problem);
  if (header_.has_value()) {
    // Files that were joined with `cat` repeat their header.
    if (named_columns_ > 1 && row.cells == header_->cells) return absl::OkStatus();
    while (row.cells.size() > named_columns_ && row.cells.back().empty()) row.cells.pop_back();
    if (row.cells.size() < named_columns_ || row.cells.size() > header_->cells.size()) {
      const char delimiter = readings_.front().parser.delimiter();
      return BadLine(
          row.line,
          absl::StrCat("has ", row.cells.size(), row.cells.size() == 1 ? " field" : " fields",
                       ", but the header in line ", header_->line, " has ", named_columns_,
                       row.cells.size() < named_columns_
                           ? "; complete or remove it"
                           : absl::StrCat("; put quotes around a value with `",
                                          std::string(1, delimiter), "`, or give --delimiter")));
    }
    Doubt(row);
  }
  std::vector<CommandItem::Field> fields;
  fields.reserve(row.cells.size());
  for (std::string& cell : row.cells) {
    fields.push_back(
        {header_.has_value() ? NameOf(header_->cells[fields.size()]) : "", std::move(cell)});
  }
  return sink_(MakeRecord(std::move(fields), row.line));
}

void CsvFormat::Doubt(const CsvRow& row) {
  const std::string label = absl::AsciiStrToLower(row.cells[0].substr(0, 16));
  if (label == "total" || label == "totals" || label == "grand total" || label == "sum") {
    if (std::exchange(doubted_total_, true)) return;
    options_.on_doubt(BadLine(row.line, "may be a row of totals, and is run like any other"));
    return;
  }
  for (size_t i = 0; i < required_columns_.size() && !doubted_gap_; ++i) {
    doubted_gap_ = row.cells[required_columns_[i]].empty();
    if (!doubted_gap_) continue;
    options_.on_doubt(BadLine(row.line, absl::StrCat("has nothing in {", options_.names.required[i],
                                                     "}, and is run like any other")));
  }
}

}  // namespace

std::unique_ptr<LineFormat> MakeCsvFormat(const RecordOptions& options, RecordSink sink) {
  return std::make_unique<CsvFormat>(options, std::move(sink));
}

}  // namespace towline::cli
