#ifndef TOWLINE_CLI_OUTPUT_PRINTER_H_
#define TOWLINE_CLI_OUTPUT_PRINTER_H_

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cli/job/command_tasks.h"
#include "cli/shell/flags.h"
#include "client/blobs.h"
#include "client/options.h"
#include "client/result.h"

namespace towline::cli {

// The flags that `map` and `wait` share.
struct OutputFlags {
  void Declare(Flags& flags);

  // INVALID_ARGUMENT for flags that do not go together.
  absl::Status Check() const;

  // Whether any flag is given that matters only to results.
  bool shapes_results() const {
    return unordered || line_buffer || tag || json || return_folder != OutputFlags().return_folder;
  }

  Order order() const { return unordered || line_buffer ? Order::kCompletion : Order::kIndex; }

  bool unordered = false;
  bool line_buffer = false;
  bool tag = false;
  bool json = false;
  bool nul = false;
  bool progress = true;
  std::string return_folder = ".";

  // No flag, but set by `logs`: a tag has the task's index, and returned files are not written.
  bool as_log = false;

  // No flag, but set for a named group, whose results can be older than the user's files.
  bool spare_changed_files = false;
};

// A command's streams, as indices.
enum Stream : uint8_t { kStdout = 0, kStderr = 1 };

// How many bytes of each stream are already printed.
using Shown = std::array<uint64_t, 2>;

// A task, as far as its result does not tell. The pointers are not owned, and null if not known.
struct About {
  const CommandItem* item = nullptr;
  const std::vector<std::string>* return_paths = nullptr;
  Shown shown = {};
};

// What a task put out, whether or not it succeeded.
const Packet& OutputOf(const Result<>& result);

// Writes results out, one whole result after another, stores the files that they return, and names
// the failures on stderr. Outputs that are blobs pass through bounded memory, except as JSON. Not
// thread-safe.
class Printer {
 public:
  // `blobs` must outlive it.
  Printer(const OutputFlags& flags, Blobs& blobs)
      : flags_(flags), blobs_(blobs), files_(flags.return_folder, flags.spare_changed_files) {}

  absl::Status Add(const Result<>& result, const About& about);

  // What begins each line of a task. Empty without `tag`.
  std::string Tag(uint64_t index, const CommandItem* item) const;

  // A part of a task's stream. With `line_buffer`, `tag` or `as_log`, no line has text of two
  // tasks.
  absl::Status AddText(uint64_t index, absl::string_view tag, Stream stream,
                       absl::string_view text);

  // Ends the lines that such text has left open, flushes, and writes a message as Note does.
  absl::Status AddNote(absl::string_view message);

  // A note that `subject` failed, where and why.
  absl::Status AddFailure(absl::string_view subject, const v1::Failure& failure);

  // A packet's bytes: as they are, or ended by NUL or by a newline that they lack.
  absl::Status AddData(const Packet& packet);
  absl::Status AddLine(const Packet& packet);

  absl::Status Write(absl::string_view bytes);
  absl::Status Flush();

  bool any_failed() const { return failed_ + cancelled_ + undelivered_ > 0; }

  // Whether a retry could mend something.
  bool any_to_retry() const { return failed_ + cancelled_ > 0; }

  // Sums up the failures on stderr, if there were any, and returns the exit status.
  int Conclude() const;

 private:
  // The latest line of a stream.
  struct Line {
    uint64_t owner = 0;
    char last = '\n';
  };

  absl::Status AddJson(const Result<>& result, const About& about, absl::Status& trouble);
  absl::Status AddPlain(const Result<>& result, const About& about, absl::Status& trouble);
  absl::StatusOr<v1::CommandResult> Unpack(const Result<>& result, const About& about,
                                           Blobs::Sink on_stdout, Blobs::Sink on_stderr,
                                           absl::Status& trouble);
  absl::Status EndLines();
  absl::Status WriteTo(Stream stream, absl::string_view bytes);

  const OutputFlags flags_;
  Blobs& blobs_;
  ReturnedFiles files_;
  std::string buffer_;
  std::array<Line, 2> lines_;
  uint64_t total_ = 0;
  uint64_t failed_ = 0;
  uint64_t cancelled_ = 0;
  uint64_t undelivered_ = 0;  // Tasks that succeeded, but whose files could not be written.
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_OUTPUT_PRINTER_H_
