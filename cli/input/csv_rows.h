// Cutting the lines of a table into rows and cells.

#ifndef TOWLINE_CLI_INPUT_CSV_ROWS_H_
#define TOWLINE_CLI_INPUT_CSV_ROWS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "cli/input/record_formats.h"

namespace towline::cli {

struct CsvCell {
  // Without the spaces and tabs at its ends, unless they were in quotes.
  absl::string_view trimmed() const;

  bool empty() const { return trimmed().empty(); }

  std::string text;

  // Whether it stood in quotes. Those are gone from `text`, and the doubled ones are single.
  bool quoted = false;

  // Whether a space came between it and the delimiter before it.
  bool indented = false;
};

struct CsvRow {
  // How many cells are not empty.
  size_t filled() const;

  // How many cells there are up to the last that is not empty.
  size_t used() const;

  // Whether a cell that stood in no quotes has one, as `27" screen` does.
  bool has_bare_quote() const;

  uint64_t line = 0;  // Where it begins.
  std::vector<CsvCell> cells;
  std::string problem;  // If it is not empty, there are no cells.
};

// Reads RFC 4180, with any delimiter. Beyond that, spaces may surround a quoted cell, and quotes
// are text in a cell that they do not enclose.
class CsvRows {
 public:
  // Without `quoting`, all quotes are text.
  CsvRows(char delimiter, bool quoting);

  char delimiter() const { return delimiter_; }

  // Returns the row that the line ends, unless all its cells are empty. After one with a problem,
  // the next line begins afresh.
  std::optional<CsvRow> Add(const InputLine& line);

  // Returns a row with a problem if the input has ended inside one.
  std::optional<CsvRow> Finish();

 private:
  // These take a cell from the front of a line, and leave the delimiter after it. They return false
  // if its quotes make no sense.
  bool TakeCell(absl::string_view& rest);
  bool TakeQuoted(absl::string_view& rest);

  absl::string_view SkipSpaces(absl::string_view text) const;
  CsvRow Fail(std::string problem);

  const char delimiter_;
  const bool quoting_;
  CsvRow row_;
  size_t row_bytes_ = 0;
  bool in_quotes_ = false;  // The last cell of `row_` goes on in the next line.
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_INPUT_CSV_ROWS_H_
