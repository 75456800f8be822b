#include "common/program.h"

#include <glog/logging.h>
#include <malloc.h>
#include <sys/resource.h>

#include <csignal>

#include "absl/debugging/symbolize.h"
#include "absl/synchronization/mutex.h"
#include "common/limits.h"

// jemalloc's control function. Null in a program that uses glibc's malloc.
extern "C" [[gnu::weak]] int mallctl(const char*, void*, size_t*, void*, size_t);

namespace towline {

void InitProgram(const char* program_name) {
  FLAGS_logtostderr = true;
  google::InitGoogleLogging(program_name);
  absl::InitializeSymbolizer(program_name);

  // Debian's Abseil is a debug build, in which every lock, gRPC's too, updates a global graph.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  // By default glibc hands each large batch back to the kernel, and faults the next one in again.
  // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread yet.
  mallopt(M_MMAP_THRESHOLD, 8 * kMiB);
  mallopt(M_TRIM_THRESHOLD, 32 * kMiB);
  // NOLINTEND(concurrency-mt-unsafe)
}

void ReleaseFreeMemory() {
  if (mallctl == nullptr) {
    malloc_trim(0);
  } else {
    mallctl("arena.4096.purge", nullptr, nullptr, nullptr, 0);  // 4096 stands for all arenas.
  }
}

void RaiseOpenFileLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool IsIgnored(int signal) {
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  return action.sa_handler == SIG_IGN;
}

}  // namespace towline
