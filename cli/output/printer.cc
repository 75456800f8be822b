#include "cli/output/printer.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cli/job/task_items.h"
#include "cli/output/describe.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "client/command/encoding.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::cli {
namespace {

constexpr size_t kBufferBytes = 64 * kKiB;
constexpr size_t kMaxLogTagBytes = 40;

// ReadData, and then a newline unless the data ends with one.
absl::Status ReadLine(const Packet& packet, Blobs& blobs, Blobs::Sink sink) {
  bool ends_line = false;
  TOWLINE_RETURN_IF_ERROR(ReadData(packet, blobs, [&](absl::string_view piece) {
    ends_line = absl::EndsWith(piece, "\n");
    return sink(piece);
  }));
  return ends_line ? absl::OkStatus() : sink("\n");
}

auto AppendTo(std::string& text) {
  return [&text](absl::string_view piece) {
    absl::StrAppend(&text, piece);
    return absl::OkStatus();
  };
}

}  // namespace

void OutputFlags::Declare(Flags& flags) {
  flags.Switch("--unordered", unordered, "Print results as they finish");
  flags.Switch("--line-buffer", line_buffer, "Print lines as they appear, while tasks run");
  flags.Switch("--tag", tag, "Begin each line with its item and a tab");
  flags.Switch("--json", json, "Print a JSON object for each task, one to a line");
  flags.Switch("-0,--null", nul, "NUL, not newline, ends items and a handler's results");
  flags.Value("--return-to", "DIR", return_folder, "Where returned files go (our folder)");
  flags.Switch("--no-progress", progress, "Show no progress, even on a terminal", false);
}

absl::Status OutputFlags::Check() const {
  if (!json || !(line_buffer || tag)) return absl::OkStatus();
  return absl::InvalidArgumentError("--json goes with neither --line-buffer nor --tag");
}

const Packet& OutputOf(const Result<>& result) {
  return result.ok() ? *result : result.failed_output();
}

absl::Status Printer::Add(const Result<>& result, const About& about) {
  const v1::Failure* failure = result.failure();
  if (!result.ok() && failure == nullptr) return result.status();
  ++total_;
  absl::Status trouble;
  TOWLINE_RETURN_IF_ERROR(flags_.json ? AddJson(result, about, trouble)
                                      : AddPlain(result, about, trouble));
  for (const std::string& path : files_.TakeEdited()) {
    TOWLINE_RETURN_IF_ERROR(AddNote(absl::StrCat(
        "kept ", path, ", which differs from what ", NameTask(result.task().index(), about.item),
        " returned; remove it to get the task's file again")));
  }
  if (failure == nullptr) {
    if (trouble.ok()) return absl::OkStatus();
    ++undelivered_;
    return AddNote(absl::StrCat(NameTask(result.task().index(), about.item),
                                " failed to return its files: ", trouble.message()));
  }
  if (failure->reason() == v1::FAILURE_REASON_CANCELLED) {
    ++cancelled_;  // They come by the thousand, and would bury the failure that caused them.
    return absl::OkStatus();
  }
  ++failed_;
  return AddFailure(NameTask(result.task().index(), about.item), *failure);
}

absl::Status Printer::AddJson(const Result<>& result, const About& about, absl::Status& trouble) {
  TaskRecord task = {.index = result.task().index(),
                     .item = about.item == nullptr ? nullptr : &about.item->text,
                     .failure = result.failure(),
                     .execution = &result.execution()};
  if (IsCommandResult(OutputOf(result))) {
    v1::CommandResult& command = task.command.emplace();
    TOWLINE_ASSIGN_OR_RETURN(const v1::CommandResult ending,
                             Unpack(result, about, AppendTo(*command.mutable_stdout_data()),
                                    AppendTo(*command.mutable_stderr_data()), trouble));
    command.MergeFrom(ending);
  } else if (result.ok()) {
    TOWLINE_RETURN_IF_ERROR(ReadData(*result, blobs_, AppendTo(task.output.emplace())));
  }
  v1::Failure undelivered;
  if (result.ok() && !trouble.ok()) {
    undelivered.set_reason(v1::FAILURE_REASON_INVALID_OUTPUT);
    undelivered.set_message(std::string(trouble.message()));
    task.failure = &undelivered;
  }
  return Write(ToJson(task));
}

absl::Status Printer::AddPlain(const Result<>& result, const About& about, absl::Status& trouble) {
  const uint64_t index = result.task().index();
  const std::string tag = Tag(index, about.item);
  const auto sink = [&](Stream stream) {
    return [&, stream, skip = about.shown[stream],
            seen = uint64_t{0}](absl::string_view piece) mutable {
      const uint64_t begin = std::exchange(seen, seen + piece.size());
      if (begin < skip) piece.remove_prefix(std::min<uint64_t>(piece.size(), skip - begin));
      TOWLINE_RETURN_IF_ERROR(CheckSignal());
      return AddText(index, tag, stream, piece);
    };
  };
  auto out = sink(kStdout);
  auto err = sink(kStderr);
  if (IsCommandResult(OutputOf(result))) {
    TOWLINE_RETURN_IF_ERROR(Unpack(result, about, std::ref(out), std::ref(err), trouble).status());
    return tag.empty() ? absl::OkStatus() : EndLines();
  }
  if (!result.ok()) return absl::OkStatus();
  if (!flags_.nul) return ReadLine(*result, blobs_, std::ref(out));
  TOWLINE_RETURN_IF_ERROR(Write(tag));
  return AddLine(*result);
}

absl::StatusOr<v1::CommandResult> Printer::Unpack(const Result<>& result, const About& about,
                                                  Blobs::Sink on_stdout, Blobs::Sink on_stderr,
                                                  absl::Status& trouble) {
  if (flags_.as_log) return ReadStreams(OutputOf(result), blobs_, on_stdout, on_stderr);
  return files_.Write(result.task().index(), OutputOf(result), blobs_, about.return_paths,
                      on_stdout, on_stderr, trouble);
}

absl::Status Printer::AddFailure(absl::string_view subject, const v1::Failure& failure) {
  std::string line = absl::StrCat(subject, " failed");
  if (!failure.worker().empty()) absl::StrAppend(&line, " on ", failure.worker());
  if (failure.attempts() > 1) absl::StrAppend(&line, " after ", failure.attempts(), " attempts");
  TOWLINE_RETURN_IF_ERROR(AddNote(absl::StrCat(line, ": ", failure.message())));
  for (const absl::string_view frame :
       absl::StrSplit(failure.stack_trace(), '\n', absl::SkipWhitespace())) {
    WriteStderr(absl::StrCat("    ", Printable(frame), "\n"));
  }
  return absl::OkStatus();
}

std::string Printer::Tag(uint64_t index, const CommandItem* item) const {
  if (!flags_.tag) return "";
  if (!flags_.as_log) {
    return absl::StrCat(item == nullptr ? absl::StrCat(index) : Printable(ItemLabel(*item)), "\t");
  }
  if (item == nullptr) return absl::StrCat("[", index, "] ");
  return absl::StrCat("[", index, " ", Printable(ItemLabel(*item, kMaxLogTagBytes)), "] ");
}

absl::Status Printer::AddText(uint64_t index, absl::string_view tag, Stream stream,
                              absl::string_view text) {
  if (text.empty()) return absl::OkStatus();
  if (!flags_.line_buffer && !flags_.tag && !flags_.as_log) return WriteTo(stream, text);
  Line& line = lines_[stream];
  std::string out;
  if (std::exchange(line.owner, index) != index && std::exchange(line.last, '\n') != '\n')
    out = "\n";
  while (!text.empty()) {
    // A progress bar redraws its line after a CR, and the tag with it.
    if (line.last == '\n' || (line.last == '\r' && text[0] != '\n')) absl::StrAppend(&out, tag);
    const size_t end = tag.empty() ? text.size() : text.find_first_of("\r\n");
    const absl::string_view part = text.substr(0, std::min(end, text.size() - 1) + 1);
    absl::StrAppend(&out, part);
    text.remove_prefix(part.size());
    line.last = part.back();
    if (out.size() < kBufferBytes) continue;
    TOWLINE_RETURN_IF_ERROR(WriteTo(stream, out));
    out.clear();
  }
  return WriteTo(stream, out);
}

absl::Status Printer::AddNote(absl::string_view message) {
  if (flags_.line_buffer || flags_.tag) TOWLINE_RETURN_IF_ERROR(EndLines());
  TOWLINE_RETURN_IF_ERROR(Flush());
  Note(message);
  lines_[kStderr].last = '\n';
  return absl::OkStatus();
}

absl::Status Printer::EndLines() {
  for (const Stream stream : {kStdout, kStderr}) {
    if (std::exchange(lines_[stream].last, '\n') == '\n') continue;
    TOWLINE_RETURN_IF_ERROR(WriteTo(stream, "\n"));
  }
  return absl::OkStatus();
}

absl::Status Printer::AddData(const Packet& packet) {
  return ReadData(packet, blobs_, [this](absl::string_view piece) { return Write(piece); });
}

absl::Status Printer::AddLine(const Packet& packet) {
  if (!flags_.nul) {
    return ReadLine(packet, blobs_, [this](absl::string_view piece) { return Write(piece); });
  }
  TOWLINE_RETURN_IF_ERROR(AddData(packet));
  return Write(absl::string_view("\0", 1));
}

absl::Status Printer::WriteTo(Stream stream, absl::string_view bytes) {
  if (stream == kStdout) return Write(bytes);
  absl::Status status = Flush();
  WriteStderr(bytes);
  return status;
}

absl::Status Printer::Write(absl::string_view bytes) {
  if (bytes.size() >= kBufferBytes) {
    TOWLINE_RETURN_IF_ERROR(Flush());
    return Print(bytes);
  }
  buffer_.append(bytes.data(), bytes.size());
  return buffer_.size() < kBufferBytes ? absl::OkStatus() : Flush();
}

absl::Status Printer::Flush() {
  absl::Status status = Print(buffer_);
  buffer_.clear();
  return status;
}

int Printer::Conclude() const {
  if (!any_failed()) return kExitOk;
  std::string line = absl::StrCat(failed_ + undelivered_, " of ", Count(total_, "task"), " failed");
  if (cancelled_ > 0) absl::StrAppend(&line, ", ", cancelled_, " cancelled");
  Note(line);
  return kExitTasksFailed;
}

}  // namespace towline::cli
