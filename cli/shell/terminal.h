// Writing to stdout and stderr. Not thread-safe, apart from the functions that only make text.

#ifndef TOWLINE_CLI_SHELL_TERMINAL_H_
#define TOWLINE_CLI_SHELL_TERMINAL_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace towline::cli {

// How soon an idle subcommand notices a signal, or that its reader has gone.
inline constexpr absl::Duration kTick = absl::Milliseconds(100);

// How long nothing must move before a subcommand says why.
inline constexpr absl::Duration kStall = absl::Seconds(3);

// How long one that keeps asking for news waits for each answer.
inline constexpr absl::Duration kPollTimeout = absl::Milliseconds(500);

// Returns `text` as one line that cannot command a terminal: control characters, marks that reverse
// the direction of writing, and bytes that are not UTF-8 become escapes such as "\x1b".
std::string Printable(absl::string_view text);

// "1 task", "2 tasks".
std::string Count(uint64_t number, absl::string_view noun);

// The two largest units: "45s", "3m05s", "2h10m", "6d01h".
std::string ShortDuration(absl::Duration duration);

// Where text is shown. The default is a file or a pipe.
struct Screen {
  size_t columns = SIZE_MAX;
  bool colour = false;
};

// These have no colour if $NO_COLOR is set or the terminal is dumb.
Screen StdoutScreen();
Screen StderrScreen();

// The values are those of ECMA-48.
enum class Style : uint8_t { kPlain = 0, kBold = 1, kRed = 31, kGreen = 32, kYellow = 33 };

std::string Paint(absl::string_view text, Style style, const Screen& screen);

// Returns the rows, of which the first is the heading, in aligned columns, with every cell made
// printable. Nothing is cut off on a narrow screen: the last column is wrapped or, if that leaves
// it too little room, each row becomes a paragraph. Defined in table.cc.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows,
                        const Screen& screen = StdoutScreen());

// Makes sure that no file or socket can be taken for a standard stream that the caller has closed.
// It needs no static constructor to have run.
void ReserveStandardStreams();

// Writes to stdout. It gives up with CANCELLED if it would block after a signal was caught.
absl::Status Print(absl::string_view bytes);

// Returns an error if Print has written something, and whoever read it has gone.
absl::Status CheckReader();

// If stdout is a pipe, tells when its reader has taken all that was printed. Meanwhile it keeps the
// pipe small, so that `poll` can wait for that.
class ReaderWatch {
 public:
  ReaderWatch();
  ReaderWatch(const ReaderWatch&) = delete;
  ReaderWatch& operator=(const ReaderWatch&) = delete;
  ~ReaderWatch();

  bool is_pipe() const { return pipe_bytes_ > 0; }

  // Fails as Print does if the reader leaves first, or a signal is caught.
  absl::Status AwaitRead() const;

 private:
  const int pipe_bytes_;
};

// Whether an error of Print or CheckReader means only that the reader has gone.
bool IsClosedPipe(const absl::Status& status);

// Writes to stderr. There is nobody to tell if that fails. If it is the same pipe as stdout, it
// counts as printing, and the next Print or CheckReader finds that the reader has gone.
void WriteStderr(absl::string_view bytes);

// Writes "towline: MESSAGE" to stderr, made printable and on a line of its own.
void Note(absl::string_view message);

// Tells a user who may have forgotten the input why nothing happens.
void NoteIfStdinIsTerminal();

// Whether stderr is a terminal on which a line can be redrawn.
bool CanShowProgress();

// Draws ASCII text at the bottom of that terminal, after a bar if `fraction` is known and there is
// room. Whatever is written next erases it.
void ShowProgress(absl::string_view text, std::optional<double> fraction = std::nullopt,
                  Style bar_style = Style::kGreen);
void EraseProgress();

}  // namespace towline::cli

#endif  // TOWLINE_CLI_SHELL_TERMINAL_H_
