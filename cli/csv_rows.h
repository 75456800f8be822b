#ifndef TOWLINE_CLI_CSV_ROWS_H_
#define TOWLINE_CLI_CSV_ROWS_H_

#include <csv.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "cli/items.h"
#include "cli/record_formats.h"

namespace towline::cli {

struct CsvRow {
  size_t filled() const { return cells.size() - absl::c_count(cells, ""); }

  uint64_t line = 0;  // Where it begins.
  std::vector<std::string> cells;
  std::string problem;  // If it is not empty, there are no cells.
};

// Turns lines into rows, with libcsv. Spaces around a cell go, unless they are inside its quotes.
class CsvRows {
 public:
  explicit CsvRows(char delimiter) : delimiter_(delimiter) { Open(); }
  CsvRows(const CsvRows&) = delete;
  CsvRows& operator=(const CsvRows&) = delete;
  ~CsvRows() { csv_free(&parser_); }

  char delimiter() const { return delimiter_; }

  // Returns the row that the line ends, unless all its cells are empty. After one with a problem,
  // the next line begins afresh.
  std::optional<CsvRow> Add(const std::string& line, uint64_t number) {
    if (row_.line == 0 && line.empty()) return std::nullopt;
    if (row_.line == 0) row_.line = number;
    row_bytes_ += line.size() + 1;
    if (row_bytes_ > kMaxItemBytes) {
      return Fail(absl::StrCat("begins a row of over ", kMaxItemBytes / kMiB,
                               " MiB; is a quote not closed?"));
    }
    if (!Parse(line) || !Parse("\n")) {
      return Fail(row_.line == number
                      ? "has a stray quote; put that field in quotes, and write its own as \"\""
                      : absl::StrCat("opens a quote that is not closed properly by line ", number));
    }
    if (row_.cells.size() > kMaxFields)
      return Fail(absl::StrCat("has over ", kMaxFields, " fields"));
    if (!std::exchange(row_ended_, false)) return std::nullopt;
    row_bytes_ = 0;
    CsvRow row = std::exchange(row_, {});
    return row.filled() == 0 ? std::nullopt : std::optional(std::move(row));
  }

  // Returns a row with a problem if the input has ended inside one.
  std::optional<CsvRow> Finish() {
    if (row_.line == 0) return std::nullopt;
    return Fail("opens a quote that is never closed");
  }

 private:
  void Open() {
    csv_init(&parser_, CSV_STRICT | CSV_REPALL_NL);
    csv_set_delim(&parser_, delimiter_);
    csv_set_blk_size(&parser_, 64 * kKiB);
  }

  bool Parse(absl::string_view text) {
    const auto on_cell = [](void* data, size_t size, void* self) {
      std::vector<std::string>& cells = static_cast<CsvRows*>(self)->row_.cells;
      if (cells.size() <= kMaxFields) cells.emplace_back(static_cast<const char*>(data), size);
    };
    const auto on_end = [](int /*end*/, void* self) {
      static_cast<CsvRows*>(self)->row_ended_ = true;
    };
    return csv_parse(&parser_, text.data(), text.size(), on_cell, on_end, this) == text.size();
  }

  CsvRow Fail(std::string problem) {
    csv_free(&parser_);
    Open();
    row_bytes_ = 0;
    row_ended_ = false;
    return {.line = std::exchange(row_, {}).line, .problem = std::move(problem)};
  }

  const char delimiter_;
  csv_parser parser_ = {};
  CsvRow row_;
  size_t row_bytes_ = 0;
  bool row_ended_ = false;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_CSV_ROWS_H_
