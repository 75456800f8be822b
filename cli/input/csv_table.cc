#include "cli/input/csv_table.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cli/input/items.h"
#include "cli/input/record_formats.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::cli {
namespace {

constexpr size_t kMaxShownValueBytes = 60;

absl::string_view NameOf(const CsvCell& cell) { return absl::StripAsciiWhitespace(cell.text); }

bool IsPadded(const CsvRow& row) {
  const auto used = static_cast<ptrdiff_t>(row.used());
  return used > 1 && std::all_of(row.cells.begin() + 1, row.cells.begin() + used,
                                 [](const CsvCell& cell) { return cell.indented; });
}

bool SpansLines(const CsvCell& cell) {
  return cell.text.find_first_of("\r\n") != std::string::npos;
}

// Whether each line of the cell at `column` would be a whole row, if its quotes were text.
bool CouldBeRows(const CsvRow& row, size_t column, char delimiter, bool padded) {
  // That is how prose and addresses have their commas.
  if (!padded && absl::StrContains(row.cells[column].text, std::string{delimiter, ' '}))
    return false;
  const std::vector<absl::string_view> lines =
      absl::StrSplit(row.cells[column].text, absl::ByAnyChar("\r\n"), absl::SkipEmpty());
  const size_t after = row.cells.size() - 1 - column;
  for (size_t i = 0; i < lines.size(); ++i) {
    const size_t outside = (i == 0 ? column : 0) + (i + 1 == lines.size() ? after : 0);
    if (outside + absl::c_count(lines[i], delimiter) != row.cells.size() - 1) return false;
  }
  return lines.size() > 1;
}

absl::Status MayEncloseRows(const CsvRow& row) {
  return BadLine(row.line,
                 "opens a quote that a later line closes; give --quotes csv if all between is "
                 "one value, or --quotes text if those lines are rows");
}

}  // namespace

size_t ColumnOf(const CsvRow& header, const std::string& name) {
  const auto fits = [folded = FoldFieldName(name)](const CsvCell& cell) {
    return FoldFieldName(NameOf(cell)) == folded;
  };
  return absl::c_find_if(header.cells, fits) - header.cells.begin();
}

bool FitsBelow(const CsvRow& first, const CsvRow& row) {
  return row.cells.size() >= first.used() && row.used() <= first.cells.size();
}

CsvTable::CsvTable(const RecordOptions& options, const RecordSink& sink, char delimiter,
                   CsvRow first, bool has_header)
    : options_(options),
      sink_(sink),
      delimiter_(delimiter),
      first_(std::move(first)),
      has_header_(has_header),
      padded_(IsPadded(first_)) {
  if (!has_header_) return;
  for (const CsvCell& cell : first_.cells) {
    names_.emplace_back(NameOf(cell));
    quotes_values_ |= cell.quoted;
  }
  leaves_quotes_bare_ = first_.has_bare_quote();
  for (const std::string& name : options_.names.required) {
    required_columns_.push_back(ColumnOf(first_, name));
  }
}

absl::Status CsvTable::CheckHeader() const {
  const bool doubtful =
      !options_.quoting.has_value() && first_.used() == 1 && SpansLines(first_.cells[0]);
  return doubtful ? MayEncloseRows(first_) : absl::OkStatus();
}

absl::Status CsvTable::Add(CsvRow row) {
  if (!row.problem.empty()) return BadLine(row.line, row.problem);
  TOWLINE_RETURN_IF_ERROR(CheckQuotes(row));
  TOWLINE_RETURN_IF_ERROR(CheckWidth(row));
  if (has_header_) {
    row.cells.resize(std::max(first_.used(), row.used()));
    TOWLINE_ASSIGN_OR_RETURN(const bool skipped, SkipsAsHeader(row));
    if (skipped) return absl::OkStatus();
    Doubt(row);
  }
  TOWLINE_RETURN_IF_ERROR(TrimOrKeepSpaces(row));
  std::vector<CommandItem::Field> fields;
  fields.reserve(row.cells.size());
  for (CsvCell& cell : row.cells) {
    fields.push_back({has_header_ ? names_[fields.size()] : "", std::move(cell.text)});
  }
  return sink_(MakeRecord(std::move(fields), row.line));
}

// Spreadsheets quote the values of a tab-separated file, but most other programs do not. Where
// quotes can be text, two unpaired ones would make one value of all the rows between them. With one
// column there are no delimiters that would show it.
absl::Status CsvTable::CheckQuotes(const CsvRow& row) {
  if (options_.quoting.has_value()) return absl::OkStatus();
  const bool tabs = delimiter_ == '\t';
  leaves_quotes_bare_ |= row.has_bare_quote();
  const CsvCell* needlessly_quoted = nullptr;
  for (const CsvCell& cell : row.cells) {
    if (!cell.quoted) continue;
    if (SpansLines(cell) &&
        (first_.used() == 1 || row.cells.size() == 1 ||
         ((tabs || leaves_quotes_bare_) && absl::StrContains(cell.text, delimiter_)) ||
         (!quotes_values_ && CouldBeRows(row, &cell - row.cells.data(), delimiter_, padded_)))) {
      return MayEncloseRows(row);
    }
    if (cell.text.find_first_of({'"', '\r', '\n', delimiter_}) != std::string::npos) {
      quotes_values_ = true;
    } else if (needlessly_quoted == nullptr) {
      needlessly_quoted = &cell;
    }
  }
  if (!tabs || quotes_values_ || needlessly_quoted == nullptr) return absl::OkStatus();
  return BadLine(row.line,
                 absl::StrCat("has \"", ToUtf8(needlessly_quoted->text, kMaxShownValueBytes),
                              "\"; give --quotes text if the quotes belong to the value, or "
                              "--quotes csv if they do not"));
}

absl::Status CsvTable::CheckWidth(const CsvRow& row) const {
  if (FitsBelow(first_, row)) return absl::OkStatus();
  const bool is_short = row.cells.size() < first_.used();
  const size_t count = is_short ? row.cells.size() : row.used();
  const bool has_quotes = absl::c_any_of(row.cells, [](const auto& cell) { return cell.quoted; });
  const std::string remedy =
      is_short ? absl::StrCat("complete or remove it",
                              has_quotes ? ", or give --quotes text if quotes are plain text" : "")
               : absl::StrCat("put quotes around a value with `", std::string(1, delimiter_),
                              "`, or give --delimiter");
  return BadLine(row.line, absl::StrCat("has ", count, count == 1 ? " field" : " fields",
                                        ", but the ", has_header_ ? "header" : "row", " in line ",
                                        first_.line, " has ", first_.used(), "; ", remedy));
}

absl::Status CsvTable::TrimOrKeepSpaces(CsvRow& row) {
  for (CsvCell& cell : row.cells) {
    if (cell.trimmed().size() == cell.text.size()) continue;
    if (options_.trim.value_or(padded_ && has_header_)) {
      cell.text = std::string(cell.trimmed());
    } else if (options_.trim.has_value()) {
      break;
    } else if (padded_) {
      return BadLine(row.line,
                     "has spaces between its values; give --spaces trim, or --spaces keep if they "
                     "belong to the values");
    } else {
      DoubtOnce(told_of_spaces_, row,
                "has a space at an end of a value, which stays in it; --spaces trim removes those");
    }
  }
  return absl::OkStatus();
}

// Files that were joined with `cat` repeat their header.
absl::StatusOr<bool> CsvTable::SkipsAsHeader(const CsvRow& row) {
  const auto is_name = [](const CsvCell& cell, const std::string& name) {
    return NameOf(cell) == name;
  };
  if (!std::equal(row.cells.begin(), row.cells.end(), names_.begin(), is_name)) return false;
  if (options_.skip_repeated_header.has_value()) return *options_.skip_repeated_header;
  if (first_.filled() > 1) {
    return BadLine(row.line,
                   "is the same as the header; give --repeated-header skip if files were joined, "
                   "or --repeated-header keep if it is an item");
  }
  DoubtOnce(told_of_header_, row,
            "is the same as the header, and is run; --repeated-header skip leaves it out");
  return false;
}

void CsvTable::Doubt(const CsvRow& row) {
  const std::string label = absl::AsciiStrToLower(row.cells[0].trimmed().substr(0, 16));
  if (label == "total" || label == "totals" || label == "grand total" || label == "sum") {
    DoubtOnce(told_of_total_, row, "may be a row of totals, and is run like any other");
    return;
  }
  for (size_t i = 0; i < required_columns_.size() && !told_of_gap_; ++i) {
    if (!row.cells[required_columns_[i]].empty()) continue;
    DoubtOnce(told_of_gap_, row,
              absl::StrCat("has nothing in {", options_.names.required[i],
                           "}, and is run like any other"));
  }
}

void CsvTable::DoubtOnce(bool& told, const CsvRow& row, absl::string_view problem) const {
  if (!std::exchange(told, true)) options_.on_doubt(BadLine(row.line, problem));
}

}  // namespace towline::cli
