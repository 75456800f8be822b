#include "worker/exec/room.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/process/guardian.h"
#include "common/status.h"
#include "worker/machine/cgroups.h"

namespace towline::internal {
namespace {

// A running command takes its folder, two for its guardian, two pipes, and two for large output.
constexpr uint64_t kFilesPerCommand = 9;

// For connections, cached commands, and the one guardian that is being started.
constexpr uint64_t kSpareFiles = 32;

// A thread of the worker, a guardian, and a shell with a short pipeline.
constexpr uint64_t kProcessesPerCommand = 6;

// For the threads that the worker has yet to start.
constexpr uint64_t kSpareProcesses = 32;

rlimit LimitOn(int resource) {
  rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return limit;
}

uint64_t CountOpenFiles() {
  std::error_code ignored;
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd", ignored), {});
}

// The limit on processes counts each thread, and a folder /proc/PID/task has a link for each.
uint64_t CountThreadsOfUser() {
  uint64_t threads = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error); !error && entry != end(entry);
       entry.increment(error)) {
    struct stat tasks = {};
    if (stat((entry->path() / "task").c_str(), &tasks) == 0 && tasks.st_uid == getuid()) {
      threads += tasks.st_nlink - 2;
    }
  }
  return threads;
}

}  // namespace

absl::StatusOr<CommandRoom> MakeRoomForCommands() {
  const rlimit original = MakeRoomForGuardians();
  const uint64_t files = LimitOn(RLIMIT_NOFILE).rlim_cur;
  const uint64_t taken = CountOpenFiles() + kSpareFiles;
  if (files < taken + kFilesPerCommand) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the limit of ", files, " open files is too low to run commands; raise ",
                     "`ulimit -Hn` to at least ", taken + kFilesPerCommand));
  }

  CommandRoom room = {.commands = kMaxSlots, .open_files = original};
  const auto fit = [&room](uint64_t limit, uint64_t spare, uint64_t each, absl::string_view what) {
    const uint64_t commands = (std::max(limit, spare + each) - spare) / each;
    if (commands >= room.commands) return;
    room.commands = commands;
    room.reason = absl::StrCat("the limit is ", limit, " ", what);
  };
  fit(files, taken, kFilesPerCommand, "open files (`ulimit -Hn`)");
  if (getuid() != 0) {
    fit(LimitOn(RLIMIT_NPROC).rlim_cur, CountThreadsOfUser() + kSpareProcesses,
        kProcessesPerCommand, "processes (`ulimit -u`)");
  }
  for (const std::filesystem::path& folder : CgroupFolders("pids")) {
    uint64_t limit = 0;
    uint64_t used = 0;
    // No limit is spelled "max".
    if (std::ifstream(folder / "pids.max") >> limit &&
        std::ifstream(folder / "pids.current") >> used) {
      fit(limit, used + kSpareProcesses, kProcessesPerCommand,
          "processes (`pids.max` of its cgroup)");
    }
  }
  return room;
}

bool IsShortage(const absl::Status& status) {
  return std::ranges::any_of(std::array{EAGAIN, EMFILE, ENFILE, ENOMEM},
                             [&status](int error) { return IsSystemError(status, error); });
}

}  // namespace towline::internal
