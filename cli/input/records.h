// The input of `towline map` in all its forms: lines, CSV, JSON Lines and grids of parameters.

#ifndef TOWLINE_CLI_INPUT_RECORDS_H_
#define TOWLINE_CLI_INPUT_RECORDS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cli/shell/flags.h"
#include "cli/shell/signals.h"
#include "client/command/command_line.h"

namespace towline::cli {

// A CommandItem's `text` is what "{}" stands for and what a named handler gets. For a line and for
// JSON Lines it is the line. For CSV and a grid it is a JSON object of strings (an array without a
// header), or the value if there is only one field.
struct RecordOptions {
  enum class Format : uint8_t { kLines, kNul, kCsv, kJsonLines, kGrid };

  struct Parameter {
    std::string name;
    std::vector<std::string> values;
  };

  bool has_fields() const { return format != Format::kLines && format != Format::kNul; }
  bool reads_stdin() const { return format != Format::kGrid; }

  Format format = Format::kLines;

  // That of stdin, as Decoder names it. Without one, formats with fields must be Unicode.
  std::string encoding;

  // For kCsv. What is not given must be plain from the input, which is refused otherwise.
  std::optional<char> delimiter;
  std::optional<uint64_t> header_line;  // 0 if there is no header.
  std::optional<bool> quoting;          // Whether quotes can enclose a value, or are only text.
  std::optional<bool> trim;             // Whether the spaces around a value go.
  std::optional<bool> skip_repeated_header;

  // For kCsv without `header_line`: the header is the row that has these.
  FieldNames names;

  // For kGrid. The last varies fastest.
  std::vector<Parameter> parameters;

  // Told, once for each kind, of what is read as it stands but may be a slip: a line that ends with
  // a space, a row of totals. RecordFlags makes it write to stderr.
  std::function<void(const absl::Status& doubt)> on_doubt = [](const absl::Status& /*doubt*/) {};
};

// The flags that say how to read the input.
class RecordFlags {
 public:
  void Declare(Flags& flags);

  // `nul` is the flag -0, which is declared with those for output. It chooses kNul if no other
  // format is given. INVALID_ARGUMENT for flags that are malformed or do not go together.
  absl::StatusOr<RecordOptions> MakeOptions(bool nul) const;

 private:
  bool csv_ = false;
  bool json_lines_ = false;
  bool header_ = true;
  std::string encoding_;
  std::string delimiter_;
  std::string quotes_;
  std::string spaces_;
  std::string repeated_header_;
  std::optional<uint64_t> header_line_;
  std::vector<std::string> parameters_;
};

using RecordSink = std::function<absl::Status(CommandItem item)>;

// Parses a stream, cut anywhere into pieces, and hands each item on as soon as it is whole. Memory
// is bounded by the size of a record. Only to find a table's header and delimiter does it read
// ahead, by up to 64 rows, and not past a row that has the `names` and no empty cell beside them.
//
// Errors are the sink's, or INVALID_ARGUMENT with the cause and the line. After one, make no
// further call. The items before it have been handed on.
class RecordParser {
 public:
  // Needs options.reads_stdin().
  static std::unique_ptr<RecordParser> Create(const RecordOptions& options, RecordSink sink);

  virtual ~RecordParser() = default;

  virtual absl::Status Add(absl::string_view piece) = 0;
  virtual absl::Status Finish() = 0;
};

// Hands every item of stdin, or of the grid, to `sink`. Errors are as above, or CANCELLED once
// `stop` is set while it reads.
//
// `flush`, if given, is for a caller that collects batches. It is called before any wait for input,
// after at most 64 KiB of input or 1,024 points of a grid, and at the end, even after bad input.
absl::Status ReadRecords(const RecordOptions& options, const Latch& stop, const RecordSink& sink,
                         const std::function<absl::Status()>& flush = nullptr);

// Returns what a named group should know an item by, for ItemKeys::Next: a line itself, and of a
// record its names and values, however the file spelled and separated them.
std::string ItemIdentity(const CommandItem& item);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_INPUT_RECORDS_H_
