#include "client/middleware/runner.h"

#include <glog/logging.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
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

  crew_.Run(count, [&](size_t number) {
    const absl::Status status = Supervise(options_.first_id + number, endpoint);
    const absl::MutexLock lock(&mutex_);
    if (!status.ok() && status_.ok()) End(status, SIGTERM);
  });
  const absl::MutexLock lock(&mutex_);
  return status_;
}

void Runner::Signal(int number) {
  const absl::MutexLock lock(&mutex_);
  End(absl::CancelledError(absl::StrCat("the runner got signal ", number)), number);
}

void Runner::End(const absl::Status& reason, int signal) {
  status_.Update(reason);
  crew_.End(signal, ::towline::internal::Reach::kGroup, options_.grace);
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
    const absl::StatusOr<int> wait_status =
        crew_.RunProgram({.argv = options_.command,
                          .environment = EnvironmentWith(variables),
                          .files = {STDOUT_FILENO, STDERR_FILENO}});
    if (absl::IsResourceExhausted(wait_status.status())) return wait_status.status();
    if (!wait_status.ok()) return absl::InvalidArgumentError(wait_status.status().message());
    if (*wait_status == 0) return absl::OkStatus();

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

}  // namespace towline::middleware
