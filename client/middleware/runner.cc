#include "client/middleware/runner.h"

#include <fcntl.h>
#include <glog/logging.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/spawn.h"
#include "common/status.h"

namespace towline::middleware {
namespace {

absl::Status Validate(const RunnerOptions& options) {
  if (options.command.empty()) return absl::InvalidArgumentError("there is no program to run");
  if (options.team.empty()) return absl::InvalidArgumentError("the team needs a name");
  if (options.size == 0 || options.size > kMaxTeamSize) {
    return absl::InvalidArgumentError(absl::StrCat("a team has 1 to ", kMaxTeamSize, " nodes"));
  }
  const std::string ids = absl::StrCat("a team of ", options.size, " has the ids 0 to ",
                                       options.size - 1, ", which rules out ");
  if (options.first_id >= options.size) {
    return absl::InvalidArgumentError(absl::StrCat(ids, "the first id ", options.first_id));
  }
  if (options.count == 0U || options.count > options.size - options.first_id) {
    return absl::InvalidArgumentError(
        absl::StrCat(ids, "a count of ", *options.count, " from id ", options.first_id));
  }
  if (!options.roles.empty() && options.roles.rbegin()->first >= options.size) {
    return absl::InvalidArgumentError(
        absl::StrCat(ids, "a role for node ", options.roles.rbegin()->first));
  }
  return absl::OkStatus();
}

// Starts a process group that lasts no longer than `lifeline` is open. That is a pipe whose other
// end the child holds. When its writer goes, Linux signals the owner of the reading end.
absl::StatusOr<pid_t> SpawnTied(const std::vector<std::string>& command,
                                std::vector<std::string> environment, FileDescriptor& lifeline) {
  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor null, OpenFile("/dev/null", O_RDONLY));
  TOWLINE_ASSIGN_OR_RETURN(Pipe pipe, MakePipe());
  const int held = pipe.read_end.get();
  lifeline = std::move(pipe.write_end);
  if (fcntl(held, F_SETSIG, SIGKILL) != 0 || fcntl(held, F_SETFL, O_ASYNC) != 0) {
    return SystemError(errno, "cannot tie a node to its runner");
  }

  absl::StatusOr<pid_t> pid =
      Spawn({.program = command[0],
             .argv = command,
             .environment = std::move(environment),
             .files = {null.get(), SpawnOptions::kInherit, SpawnOptions::kInherit, held},
             .leads_group = true});
  if (pid.ok()) fcntl(held, F_SETOWN, -*pid);
  if (pid.ok() || absl::IsResourceExhausted(pid.status())) return pid;
  return absl::InvalidArgumentError(pid.status().message());
}

std::string DescribeEnd(int wait_status) {
  if (WIFEXITED(wait_status)) return absl::StrCat("exited with ", WEXITSTATUS(wait_status));
  return absl::StrCat("was killed by signal ", WTERMSIG(wait_status), " (",
                      absl::NullSafeStringView(sigdescr_np(WTERMSIG(wait_status))), ")");
}

}  // namespace

absl::Status Runner::Run() {
  TOWLINE_RETURN_IF_ERROR(Validate(options_));
  TOWLINE_ASSIGN_OR_RETURN(const Endpoint endpoint, ResolveEndpoint(options_.endpoint));
  const uint32_t count = options_.count.value_or(options_.size - options_.first_id);

  std::vector<std::jthread> threads;
  threads.reserve(count);
  const absl::MutexLock lock(&mutex_);
  supervisors_ = count;
  for (uint32_t id = options_.first_id; id < options_.first_id + count; ++id) {
    threads.emplace_back([this, id, &endpoint] {
      const absl::Status status = Supervise(id, endpoint);
      const absl::MutexLock done(&mutex_);
      if (!status.ok() && status_.ok()) End(status, SIGTERM);
      --supervisors_;
    });
  }
  const auto all_gone = [this] { return supervisors_ == 0; };
  const auto ending = [this] { return supervisors_ == 0 || !status_.ok(); };
  mutex_.Await(absl::Condition(&ending));
  if (!mutex_.AwaitWithTimeout(absl::Condition(&all_gone), options_.grace)) End(status_, SIGKILL);
  mutex_.Await(absl::Condition(&all_gone));
  return status_;
}

void Runner::Signal(int number) {
  const absl::MutexLock lock(&mutex_);
  End(absl::CancelledError(absl::StrCat("the runner got signal ", number)), number);
}

void Runner::End(const absl::Status& reason, int signal) {
  status_.Update(reason);
  for (const pid_t pid : processes_) kill(-pid, signal);
}

absl::Status Runner::Supervise(uint32_t id, const Endpoint& endpoint) {
  const uint32_t most = options_.auto_recover ? options_.max_restarts : 0;
  const int64_t recovery_seconds = absl::ToInt64Seconds(absl::Ceil(
      std::clamp(options_.recovery, absl::Seconds(1), absl::Hours(1)), absl::Seconds(1)));
  const auto role = options_.roles.find(id);
  for (uint32_t restarts = 0;; ++restarts) {
    const bool last = restarts == most;
    std::map<std::string, std::string> variables = {
        {kTeamVariable, options_.team},
        {kTeamSizeVariable, absl::StrCat(options_.size)},
        {kNodeIdVariable, absl::StrCat(id)},
        {kRoleVariable, role == options_.roles.end() ? options_.role : role->second},
        {kRestartsVariable, absl::StrCat(restarts)},
        {kRecoveryVariable, absl::StrCat(last ? 0 : recovery_seconds)},
    };
    variables.merge(EndpointVariables(endpoint));
    const absl::StatusOr<int> wait_status = RunProcess(EnvironmentWith(variables));
    if (!wait_status.ok() || *wait_status == 0) return wait_status.status();

    std::string message = absl::StrCat("node ", id, " ", DescribeEnd(*wait_status));
    if (last && restarts > 0) absl::StrAppend(&message, " on try ", restarts + 1, ", its last");
    const absl::MutexLock lock(&mutex_);
    if (last || !status_.ok()) return absl::AbortedError(message);
    absl::StrAppend(&message, "; restart ", restarts + 1, " of ", most);
    if (options_.on_restart) {
      options_.on_restart(message);
    } else {
      LOG(WARNING) << message;
    }
  }
}

absl::StatusOr<int> Runner::RunProcess(std::vector<std::string> environment) {
  FileDescriptor lifeline;
  pid_t pid = 0;
  {
    const absl::MutexLock lock(&mutex_);
    TOWLINE_RETURN_IF_ERROR(status_);
    TOWLINE_ASSIGN_OR_RETURN(pid, SpawnTied(options_.command, std::move(environment), lifeline));
    processes_.insert(pid);
  }
  siginfo_t info;
  while (waitid(P_PID, pid, &info, WEXITED | WNOWAIT) != 0 && errno == EINTR) {
  }
  const absl::MutexLock lock(&mutex_);
  processes_.erase(pid);
  kill(-pid, SIGKILL);  // What the node has left behind.
  int wait_status = 0;
  if (waitpid(pid, &wait_status, 0) == pid) return wait_status;
  return SystemError(errno, "cannot learn how a node ended (is SIGCHLD ignored?)");
}

}  // namespace towline::middleware
