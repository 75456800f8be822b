#include "client/middleware/runner.h"

#include <glog/logging.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <memory>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "common/limits.h"
#include "common/process/guardian.h"
#include "common/spawn.h"
#include "common/status.h"

namespace towline::middleware {
namespace {

using ::towline::internal::Guardian;
using ::towline::internal::ProgramEnd;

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
  for (const Guardian* guardian : guardians_) guardian->Signal(signal);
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
  std::unique_ptr<Guardian> guardian;
  {
    const absl::MutexLock lock(&mutex_);
    TOWLINE_RETURN_IF_ERROR(status_);
    TOWLINE_ASSIGN_OR_RETURN(guardian, Guardian::Start());
    TOWLINE_RETURN_IF_ERROR(guardian->Launch({.argv = options_.command,
                                              .environment = std::move(environment),
                                              .files = {STDOUT_FILENO, STDERR_FILENO}}));
    guardians_.insert(guardian.get());
  }
  const absl::StatusOr<ProgramEnd> end = guardian->Wait();
  const absl::MutexLock lock(&mutex_);
  guardians_.erase(guardian.get());
  if (!end.ok()) return W_EXITCODE(0, SIGKILL);  // That is what becomes of a node without guardian.
  if (end->start_error == 0) return end->wait_status;
  const absl::Status refusal = SystemError(end->start_error, "cannot start " + options_.command[0]);
  return absl::IsResourceExhausted(refusal) ? refusal
                                            : absl::InvalidArgumentError(refusal.message());
}

}  // namespace towline::middleware
