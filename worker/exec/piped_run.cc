#include "worker/exec/piped_run.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>

#include "common/status.h"

namespace towline::internal {
namespace {

// Carries one of a program's streams to its sink. Both ends stay open here, as it is the guardian
// who tells when the stream is over, and a hang-up before that would be a wake-up for nothing.
class OutputPipe {
 public:
  explicit OutputPipe(OutputSink sink) : sink_(sink) {}

  absl::Status Open() {
    TOWLINE_ASSIGN_OR_RETURN(pipe_, MakePipe());
    return absl::OkStatus();
  }

  int read_end() const { return pipe_.read_end.get(); }
  int write_end() const { return pipe_.write_end.get(); }

  // Passes on what the pipe holds now, and so never waits for a writer.
  absl::Status Pump() {
    int available = 0;
    if (ioctl(read_end(), FIONREAD, &available) == 0 && available == 0) return absl::OkStatus();
    buffer_.resize(available);
    const ssize_t got = available == 0 ? -1 : read(read_end(), buffer_.data(), buffer_.size());
    if (got < 0) return SystemError(errno, "cannot read the command's output");
    return sink_(absl::string_view(buffer_.data(), got));
  }

 private:
  OutputSink sink_;
  Pipe pipe_;
  std::string buffer_;
};

}  // namespace

absl::StatusOr<ProgramEnd> RunPiped(Guardian& guardian, Program& program,
                                    const std::stop_token& stop, OutputSink on_stdout,
                                    OutputSink on_stderr, bool& started) {
  std::array<OutputPipe, 2> pipes = {OutputPipe(on_stdout), OutputPipe(on_stderr)};
  for (OutputPipe& pipe : pipes) TOWLINE_RETURN_IF_ERROR(pipe.Open());
  program.files = {pipes[0].write_end(), pipes[1].write_end()};
  TOWLINE_RETURN_IF_ERROR(guardian.Launch(program));
  started = true;
  const std::stop_callback on_stop(stop, [&guardian] { guardian.Stop(); });

  std::array<pollfd, 3> sources = {{{.fd = pipes[0].read_end(), .events = POLLIN},
                                    {.fd = pipes[1].read_end(), .events = POLLIN},
                                    {.fd = guardian.end_event(), .events = POLLIN}}};
  while (sources[2].revents == 0) {
    if (poll(sources.data(), sources.size(), -1) < 0) continue;
    for (size_t i = 0; i < pipes.size(); ++i) {
      if (sources[i].revents != 0) TOWLINE_RETURN_IF_ERROR(pipes[i].Pump());
    }
  }
  TOWLINE_ASSIGN_OR_RETURN(const ProgramEnd end, guardian.Wait());
  for (OutputPipe& pipe : pipes) TOWLINE_RETURN_IF_ERROR(pipe.Pump());
  started = end.start_error == 0;
  return end;
}

}  // namespace towline::internal
