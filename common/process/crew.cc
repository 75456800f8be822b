#include "common/process/crew.h"

#include <algorithm>
#include <csignal>
#include <memory>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "common/status.h"

namespace towline::internal {

void Crew::Run(size_t size, absl::FunctionRef<void(size_t)> member) {
  size_t members = size;
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (size_t number = 0; number < size; ++number) {
    threads.emplace_back([&, number] {
      member(number);
      const absl::MutexLock lock(&mutex_);
      --members;
      changed_.Signal();
    });
  }
  const absl::MutexLock lock(&mutex_);
  while (members > 0 && absl::Now() < kill_time_) changed_.WaitWithDeadline(&mutex_, kill_time_);
  for (const Guardian* guardian : guardians_) guardian->Signal(SIGKILL);
}

absl::StatusOr<int> Crew::RunProgram(const Program& program) {
  std::unique_ptr<Guardian> guardian;
  {
    const absl::MutexLock lock(&mutex_);
    if (ending_) return absl::CancelledError("the programs are being ended");
    TOWLINE_ASSIGN_OR_RETURN(guardian, Guardian::Start(open_files_));
    TOWLINE_RETURN_IF_ERROR(guardian->Launch(program));
    guardians_.insert(guardian.get());
  }
  const ProgramEnd end = guardian->Wait().value_or(kKilled);
  const absl::MutexLock lock(&mutex_);
  guardians_.erase(guardian.get());
  if (end.start_error != 0) return SystemError(end.start_error, "cannot start " + program.argv[0]);
  return end.wait_status;
}

void Crew::End(int signal, Reach reach, absl::Duration grace) {
  const absl::MutexLock lock(&mutex_);
  ending_ = true;
  kill_time_ = std::min(kill_time_, absl::Now() + grace);
  for (const Guardian* guardian : guardians_) guardian->Signal(signal, reach);
  changed_.Signal();
}

bool Crew::AwaitEnd(absl::Duration timeout) {
  const absl::MutexLock lock(&mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&ending_), timeout);
}

}  // namespace towline::internal
