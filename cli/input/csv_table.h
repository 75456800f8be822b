// Turning the rows of a table into items, once its delimiter and its header are known.

#ifndef TOWLINE_CLI_INPUT_CSV_TABLE_H_
#define TOWLINE_CLI_INPUT_CSV_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/input/csv_rows.h"
#include "cli/input/records.h"

namespace towline::cli {

// Returns the column of `header` with this name, or the number of columns.
size_t ColumnOf(const CsvRow& header, const std::string& name);

// Whether `row` has as many cells as a row below `first` must, but for empty ones at their ends.
bool FitsBelow(const CsvRow& first, const CsvRow& row);

class CsvTable {
 public:
  // `first` is the header or, without `has_header`, the first row, which must be added too. It has
  // no problem. `options` and `sink` must outlive the table.
  CsvTable(const RecordOptions& options, const RecordSink& sink, char delimiter, CsvRow first,
           bool has_header);

  // Refuses a header that could be meant in two ways.
  absl::Status CheckHeader() const;

  // Hands the row's item to the sink. Refuses a row that could be meant in two ways.
  absl::Status Add(CsvRow row);

 private:
  absl::Status CheckQuotes(const CsvRow& row);
  absl::Status CheckWidth(const CsvRow& row) const;
  absl::Status TrimOrKeepSpaces(CsvRow& row);
  absl::StatusOr<bool> SkipsAsHeader(const CsvRow& row);
  void Doubt(const CsvRow& row);

  // Tells of a doubt, unless `told` is set, and sets it.
  void DoubtOnce(bool& told, const CsvRow& row, absl::string_view problem) const;

  const RecordOptions& options_;
  const RecordSink& sink_;
  const char delimiter_;
  const CsvRow first_;
  const bool has_header_;
  const bool padded_;  // The first row has a space after each delimiter.
  std::vector<std::string> names_;
  std::vector<size_t> required_columns_;

  // What the rows so far have shown of their writer.
  bool quotes_values_ = false;
  bool leaves_quotes_bare_ = false;

  bool told_of_spaces_ = false;
  bool told_of_header_ = false;
  bool told_of_total_ = false;
  bool told_of_gap_ = false;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_INPUT_CSV_TABLE_H_
