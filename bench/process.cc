#include "bench/process.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>
#include <fstream>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/limits.h"
#include "common/spawn.h"
#include "common/status.h"

namespace towline::bench {

absl::StatusOr<Process> Process::Start(const std::vector<std::string>& arguments,
                                       const std::string& log_path) {
  TOWLINE_ASSIGN_OR_RETURN(Pipe output, MakePipe());
  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor log,
                           OpenFile(log_path, O_WRONLY | O_CREAT | O_TRUNC));
  SpawnOptions options = {.program = "/proc/self/exe",
                          .argv = {"towline"},
                          .environment = EnvironmentWith({}),
                          .files = {SpawnOptions::kInherit, output.write_end.get(), log.get()}};
  options.argv.insert(options.argv.end(), arguments.begin(), arguments.end());
  TOWLINE_ASSIGN_OR_RETURN(const pid_t pid, Spawn(std::move(options)));
  return Process(pid, std::move(output.read_end), log_path);
}

absl::StatusOr<std::string> Process::AwaitAddress() {
  std::string line;
  for (char byte = 0; read(output_.get(), &byte, 1) == 1 && byte != '\n';) line.push_back(byte);
  absl::string_view address = line;
  if (absl::ConsumePrefix(&address, "listening on ")) return std::string(address);
  std::ifstream log(log_path_);
  return absl::InternalError(absl::StrCat("a server did not start: ",
                                          std::string(std::istreambuf_iterator<char>(log), {})));
}

void Process::Stop(int signal) {
  if (pid_ == 0) return;
  kill(pid_, signal);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
}

absl::StatusOr<double> Process::MemoryBytes(const std::string& field) const {
  std::ifstream status(absl::StrCat("/proc/", pid_, "/status"));
  for (std::string word; status >> word;) {
    if (double kib = 0; word == field + ":" && status >> kib) return kib * kKiB;
  }
  return absl::InternalError(absl::StrCat("process ", pid_, " has no ", field));
}

absl::StatusOr<absl::Duration> Process::CpuTime() const {
  clockid_t clock = 0;
  timespec time{};
  if (clock_getcpuclockid(pid_, &clock) != 0 || clock_gettime(clock, &time) != 0) {
    return absl::InternalError(absl::StrCat("process ", pid_, " has no CPU clock"));
  }
  return absl::DurationFromTimespec(time);
}

}  // namespace towline::bench
