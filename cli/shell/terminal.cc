#include "cli/shell/terminal.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cli/shell/signals.h"
#include "common/endpoint.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::cli {
namespace {

constexpr char kEraseLine[] = "\r\x1b[K";

// A bar keeps its length while the text beside it, of up to so many columns, changes.
constexpr size_t kProgressTextColumns = 56;
constexpr size_t kShortestBar = 12;
constexpr size_t kLongestBar = 40;

// The state of the process's standard streams.
bool printed = false;  // To stdout, also by way of stderr.
bool reader_gone = false;
bool progress_shown = false;
bool mid_line = false;  // Stderr, or a terminal on stdout, has a line that is not ended.

// `character` is one character of UTF-8. Byte order is the order of code points.
bool IsControl(absl::string_view character) {
  // NOLINTBEGIN(misc-misleading-bidirectional): these are the marks to keep out.
  return character < " " || (character >= "\x7F" && character <= "\xC2\x9F") ||
         (character >= "\xE2\x80\xA8" && character <= "\xE2\x80\xAE") ||
         (character >= "\xE2\x81\xA6" && character <= "\xE2\x81\xA9");
  // NOLINTEND(misc-misleading-bidirectional)
}

bool IsCapableTerminal(int fd) { return isatty(fd) != 0 && GetEnv("TERM") != "dumb"; }

Screen ScreenOf(int fd) {
  Screen screen = {.colour = IsCapableTerminal(fd) && GetEnv("NO_COLOR").empty()};
  winsize size = {};
  if (ioctl(fd, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) screen.columns = size.ws_col;
  return screen;
}

// As in `towline ... 2>&1 | head`.
bool StderrIsStdoutsPipe() {
  struct stat out = {};
  struct stat err = {};
  return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
         (S_ISFIFO(out.st_mode) || S_ISSOCK(out.st_mode)) && out.st_dev == err.st_dev &&
         out.st_ino == err.st_ino;
}

absl::Status ClosedPipe() { return absl::CancelledError("the reader of the output has gone"); }

absl::Status Write(int fd, absl::string_view bytes) {
  while (!bytes.empty()) {
    pollfd writable = {fd, POLLOUT, 0};
    const bool interrupted = CaughtSignal() != 0;
    if (interrupted && poll(&writable, 1, 0) <= 0) return absl::CancelledError("interrupted");
    // A pipe that has room takes PIPE_BUF bytes without blocking.
    const ssize_t written = write(
        fd, bytes.data(), interrupted ? std::min<size_t>(bytes.size(), PIPE_BUF) : bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<size_t>(written));
    } else if (errno == EAGAIN) {
      poll(&writable, 1, -1);
    } else if (errno == EPIPE) {
      return ClosedPipe();
    } else if (errno != EINTR) {
      return absl::UnavailableError(SystemError(errno, "cannot write the output").message());
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string Printable(absl::string_view text) {
  std::string out;
  while (!text.empty()) {
    size_t length = 1;
    while (length <= 4 && !IsUtf8(text.substr(0, length))) ++length;
    const absl::string_view character = text.substr(0, length <= 4 ? length : 1);
    text.remove_prefix(character.size());
    if (length <= 4 && !IsControl(character)) {
      absl::StrAppend(&out, character);
    } else if (character == "\n" || character == "\t") {
      out += character == "\n" ? "\\n" : "\\t";
    } else {
      for (const unsigned char byte : character) absl::StrAppendFormat(&out, "\\x%02x", byte);
    }
  }
  return out;
}

std::string Count(uint64_t number, absl::string_view noun) {
  return absl::StrCat(number, " ", noun, number == 1 ? "" : "s");
}

std::string ShortDuration(absl::Duration duration) {
  const int64_t seconds = std::max<int64_t>(0, absl::ToInt64Seconds(duration));
  const int64_t minutes = seconds / 60;
  const int64_t hours = minutes / 60;
  if (minutes == 0) return absl::StrFormat("%ds", seconds);
  if (hours == 0) return absl::StrFormat("%dm%02ds", minutes, seconds % 60);
  if (hours < 24) return absl::StrFormat("%dh%02dm", hours, minutes % 60);
  return absl::StrFormat("%dd%02dh", hours / 24, hours % 24);
}

Screen StdoutScreen() { return ScreenOf(STDOUT_FILENO); }
Screen StderrScreen() { return ScreenOf(STDERR_FILENO); }

std::string Paint(absl::string_view text, Style style, const Screen& screen) {
  if (!screen.colour || style == Style::kPlain) return std::string(text);
  return absl::StrCat("\x1b[", static_cast<int>(style), "m", text, "\x1b[m");
}

void ReserveStandardStreams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // It gets the lowest free number. Opened the wrong way, it fails as the closed stream would.
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

absl::Status Print(absl::string_view bytes) {
  static const bool is_terminal = isatty(STDOUT_FILENO) != 0;
  if (reader_gone) return ClosedPipe();
  if (bytes.empty()) return absl::OkStatus();
  EraseProgress();
  printed = true;
  if (is_terminal) mid_line = !absl::EndsWith(bytes, "\n");
  return Write(STDOUT_FILENO, bytes);
}

absl::Status CheckReader() {
  pollfd out = {STDOUT_FILENO, 0, 0};
  return printed && poll(&out, 1, 0) > 0 ? ClosedPipe() : absl::OkStatus();
}

ReaderWatch::ReaderWatch() : pipe_bytes_(fcntl(STDOUT_FILENO, F_GETPIPE_SZ)) {}

ReaderWatch::~ReaderWatch() {
  if (is_pipe()) fcntl(STDOUT_FILENO, F_SETPIPE_SZ, pipe_bytes_);
}

absl::Status ReaderWatch::AwaitRead() const {
  constexpr int kTickMillis = 50;
  if (!is_pipe()) return absl::OkStatus();
  for (pollfd out = {STDOUT_FILENO, 0, 0};; poll(&out, 1, kTickMillis)) {
    int unread = 0;
    if (ioctl(STDOUT_FILENO, FIONREAD, &unread) != 0 || unread == 0) return absl::OkStatus();
    if ((out.revents & POLLERR) != 0) return ClosedPipe();
    TOWLINE_RETURN_IF_ERROR(CheckSignal());
    // A pipe of one page has room only when it is empty. One that holds more cannot shrink yet.
    out.events = fcntl(STDOUT_FILENO, F_SETPIPE_SZ, 1) > 0 ? POLLOUT : 0;
  }
}

bool IsClosedPipe(const absl::Status& status) { return status == ClosedPipe(); }

void WriteStderr(absl::string_view bytes) {
  static const bool is_stdout = StderrIsStdoutsPipe();
  if (bytes.empty()) return;
  EraseProgress();
  mid_line = !absl::EndsWith(bytes, "\n");
  const absl::Status written = Write(STDERR_FILENO, bytes);
  printed |= is_stdout;
  reader_gone |= is_stdout && IsClosedPipe(written);
}

void Note(absl::string_view message) {
  WriteStderr(absl::StrCat(mid_line ? "\n" : "", "towline: ", Printable(message), "\n"));
}

void NoteIfStdinIsTerminal() {
  if (isatty(STDIN_FILENO) != 0) Note("reading the input from the terminal; Ctrl-D ends it");
}

bool CanShowProgress() { return IsCapableTerminal(STDERR_FILENO); }

void ShowProgress(absl::string_view text, std::optional<double> fraction, Style bar_style) {
  if (mid_line) return;  // It would erase a task's output.
  const Screen screen = StderrScreen();
  const size_t room = screen.columns - 1;  // In the last column some terminals wrap.
  const size_t taken = std::max(text.size(), kProgressTextColumns) + std::strlen("[] ");
  std::string line = kEraseLine;
  if (fraction.has_value() && room >= taken + kShortestBar) {
    const size_t length = std::min(room - taken, kLongestBar);
    const auto filled =
        static_cast<size_t>(std::clamp(*fraction, 0.0, 1.0) * static_cast<double>(length));
    absl::StrAppend(&line, "[", Paint(std::string(filled, '#'), bar_style, screen),
                    std::string(length - filled, '.'), "] ");
  }
  // Whole clauses go, so that no number is cut short.
  if (text.size() > room) text = text.substr(0, std::min(room, text.rfind(',', room)));
  progress_shown = true;
  Write(STDERR_FILENO, absl::StrCat(line, text)).IgnoreError();
}

void EraseProgress() {
  if (std::exchange(progress_shown, false)) Write(STDERR_FILENO, kEraseLine).IgnoreError();
}

}  // namespace towline::cli
