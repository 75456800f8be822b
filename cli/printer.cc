#include "cli/printer.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cli/describe.h"
#include "cli/signals.h"
#include "cli/subcommand.h"
#include "cli/terminal.h"
#include "common/limits.h"
#include "common/status.h"
#include "worker/command.h"

namespace towline::cli {
namespace {

constexpr size_t kBufferBytes = 64 * kKiB;
constexpr size_t kMaxShownItemBytes = 200;

bool IsCommandResult(const Packet& packet) {
  return packet.type() == "type.googleapis.com/towline.v1.CommandResult";
}

void NoteFailure(const Result<>& result, const std::string* item) {
  const v1::Failure& failure = *result.failure();
  std::string line = absl::StrCat("task ", result.task().index());
  if (item != nullptr) {
    absl::StrAppend(&line, " (", item->substr(0, kMaxShownItemBytes),
                    item->size() > kMaxShownItemBytes ? "...)" : ")");
  }
  absl::StrAppend(&line, " failed");
  if (!failure.worker().empty()) absl::StrAppend(&line, " on ", failure.worker());
  if (failure.attempts() > 1) absl::StrAppend(&line, " after ", failure.attempts(), " attempts");
  Note(absl::StrCat(line, ": ", failure.message()));
  // For a command, a trace could show only the worker's own code.
  if (IsCommandResult(result.failed_output())) return;
  for (const absl::string_view frame :
       absl::StrSplit(failure.stack_trace(), '\n', absl::SkipWhitespace())) {
    WriteStderr(absl::StrCat("    ", Printable(frame), "\n"));
  }
}

}  // namespace

void OutputFlags::Declare(Flags& flags) {
  flags.Switch("--unordered", unordered, "Print results as they finish");
  flags.Switch("--json", json, "Print a JSON object for each task, one to a line");
  flags.Switch("-0,--null", nul, "NUL, not newline, ends items and a handler's results");
  flags.Switch("--no-progress", progress, "Show no progress, even on a terminal", false);
}

absl::Status Printer::Add(const Result<>& result, const std::string* item) {
  const v1::Failure* failure = result.failure();
  if (!result.ok() && failure == nullptr) return result.status();
  ++total_;
  const Packet& output = result.ok() ? *result : result.failed_output();
  TOWLINE_RETURN_IF_ERROR(flags_.json ? AddJson(result, output, item) : AddPlain(result, output));
  if (failure == nullptr) return absl::OkStatus();
  if (failure->reason() == v1::FAILURE_REASON_CANCELLED) {
    ++cancelled_;  // They come by the thousand, and would bury the failure that caused them.
    return absl::OkStatus();
  }
  ++failed_;
  TOWLINE_RETURN_IF_ERROR(Flush());
  NoteFailure(result, item);
  return absl::OkStatus();
}

absl::Status Printer::Flush() {
  absl::Status status = Print(buffer_);
  buffer_.clear();
  return status;
}

int Printer::Conclude() const {
  if (failed_ + cancelled_ == 0) return kExitOk;
  std::string line = absl::StrCat(failed_, " of ", Count(total_, "task"), " failed");
  if (cancelled_ > 0) absl::StrAppend(&line, ", ", cancelled_, " cancelled");
  Note(line);
  return kExitTasksFailed;
}

absl::Status Printer::AddJson(const Result<>& result, const Packet& output,
                              const std::string* item) {
  TaskRecord task = {.index = result.task().index(),
                     .item = item,
                     .failure = result.failure(),
                     .execution = &result.execution()};
  const auto append_to = [](std::string& text) {
    return [&text](absl::string_view piece) {
      absl::StrAppend(&text, piece);
      return absl::OkStatus();
    };
  };
  if (IsCommandResult(output)) {
    v1::CommandResult& command = task.command.emplace();
    CommandResultReader reader(append_to(*command.mutable_stdout_data()),
                               append_to(*command.mutable_stderr_data()));
    TOWLINE_RETURN_IF_ERROR(
        ReadData(output, [&reader](absl::string_view piece) { return reader.Add(piece); }));
    TOWLINE_ASSIGN_OR_RETURN(const v1::CommandResult ending, reader.Finish());
    command.MergeFrom(ending);
  } else if (result.ok()) {
    TOWLINE_RETURN_IF_ERROR(ReadData(output, append_to(task.output.emplace())));
  }
  return Write(ToJson(task));
}

absl::Status Printer::AddPlain(const Result<>& result, const Packet& output) {
  if (IsCommandResult(output)) {
    CommandResultReader reader([this](absl::string_view bytes) { return Write(bytes); },
                               [this](absl::string_view bytes) {
                                 absl::Status status = Flush();
                                 WriteStderr(bytes);
                                 return status;
                               });
    TOWLINE_RETURN_IF_ERROR(
        ReadData(output, [&reader](absl::string_view piece) { return reader.Add(piece); }));
    return reader.Finish().status();
  }
  return result.ok() ? AddLine(output) : absl::OkStatus();
}

absl::Status Printer::AddData(const Packet& packet) {
  return ReadData(packet, [this](absl::string_view piece) { return Write(piece); });
}

absl::Status Printer::AddLine(const Packet& packet) {
  bool ends_line = false;
  TOWLINE_RETURN_IF_ERROR(ReadData(packet, [&](absl::string_view piece) {
    ends_line = absl::EndsWith(piece, "\n");
    return Write(piece);
  }));
  if (flags_.nul) return Write(absl::string_view("\0", 1));
  return ends_line ? absl::OkStatus() : Write("\n");
}

absl::Status Printer::ReadData(const Packet& packet, Blobs::Sink sink) {
  if (!packet.has_blob()) return sink(packet.data());
  return blobs_.Get(packet.blob(), [sink](absl::string_view piece) {
    return CaughtSignal() == 0 ? sink(piece) : absl::CancelledError("interrupted");
  });
}

absl::Status Printer::Write(absl::string_view bytes) {
  buffer_.append(bytes.data(), bytes.size());
  return buffer_.size() < kBufferBytes ? absl::OkStatus() : Flush();
}

}  // namespace towline::cli
