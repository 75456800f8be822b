#include "worker/exec/piped_run.h"

#include <poll.h>

#include <array>
#include <string>

#include "common/process/output_pipe.h"
#include "common/status.h"

namespace towline::internal {
namespace {

absl::Status Pump(const Pipe& pipe, OutputSink sink) {
  TOWLINE_ASSIGN_OR_RETURN(const std::string piece, ReadAvailable(pipe));
  return piece.empty() ? absl::OkStatus() : sink(piece);
}

}  // namespace

absl::StatusOr<ProgramEnd> RunPiped(Guardian& guardian, Program& program,
                                    const std::stop_token& stop, OutputSink on_stdout,
                                    OutputSink on_stderr, bool& started) {
  TOWLINE_ASSIGN_OR_RETURN(const Pipe out, MakePipe());
  TOWLINE_ASSIGN_OR_RETURN(const Pipe err, MakePipe());
  program.files = {out.write_end.get(), err.write_end.get()};
  TOWLINE_RETURN_IF_ERROR(guardian.Launch(program));
  started = true;
  const std::stop_callback on_stop(stop, [&guardian] { guardian.Stop(); });

  std::array<pollfd, 3> sources = {{{.fd = out.read_end.get(), .events = POLLIN},
                                    {.fd = err.read_end.get(), .events = POLLIN},
                                    {.fd = guardian.end_event(), .events = POLLIN}}};
  while (sources[2].revents == 0) {
    if (poll(sources.data(), sources.size(), -1) < 0) continue;
    if (sources[0].revents != 0) TOWLINE_RETURN_IF_ERROR(Pump(out, on_stdout));
    if (sources[1].revents != 0) TOWLINE_RETURN_IF_ERROR(Pump(err, on_stderr));
  }
  TOWLINE_ASSIGN_OR_RETURN(const ProgramEnd end, guardian.Wait());
  TOWLINE_RETURN_IF_ERROR(Pump(out, on_stdout));
  TOWLINE_RETURN_IF_ERROR(Pump(err, on_stderr));
  started = end.start_error == 0;
  return end;
}

}  // namespace towline::internal
