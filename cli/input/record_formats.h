// The formats behind RecordParser, each of which reads decoded lines.

#ifndef TOWLINE_CLI_INPUT_RECORD_FORMATS_H_
#define TOWLINE_CLI_INPUT_RECORD_FORMATS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cli/input/records.h"

namespace towline::cli {

// As many as a spreadsheet has columns.
inline constexpr size_t kMaxFields = 16384;

struct InputLine {
  absl::string_view text;  // Without its end.
  uint64_t number = 0;
  absl::string_view break_before;  // How the line before it ended.
};

class LineFormat {
 public:
  virtual ~LineFormat() = default;

  // Takes every line, empty or not.
  virtual absl::Status Add(const InputLine& line) = 0;
  virtual absl::Status Finish() { return absl::OkStatus(); }
};

// In records_csv.cc. It needs UTF-8.
std::unique_ptr<LineFormat> MakeCsvFormat(const RecordOptions& options, RecordSink sink);

// In records_json.cc. `line` is UTF-8, and not blank.
absl::StatusOr<CommandItem> ParseJsonLine(std::string line, uint64_t number);

// Makes the item of a row or of a point in a grid. The fields are not empty.
CommandItem MakeRecord(std::vector<CommandItem::Field> fields, uint64_t line);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_INPUT_RECORD_FORMATS_H_
