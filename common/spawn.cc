#include "common/spawn.h"

#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/status.h"

namespace towline {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

void SetAttributes(const SpawnOptions& options, posix_spawnattr_t& attributes) {
  sigset_t signals;
  sigemptyset(&signals);
  // Unlike sigfillset, this includes libc's own two signals, which the child would else ignore.
  if (options.blocks_signals) std::memset(&signals, 0xFF, sizeof(signals));
  posix_spawnattr_setsigmask(&attributes, &signals);
  for (const int number : {SIGINT, SIGTERM, SIGPIPE}) sigaddset(&signals, number);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  constexpr int16_t kSetSignals = POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF;
  posix_spawnattr_setflags(&attributes,
                           options.leads_group ? kSetSignals | POSIX_SPAWN_SETPGROUP : kSetSignals);
}

// Our descriptors may have any numbers, so they are first copied out of the way, into `copies`.
// Returns 0 or an errno.
int SetFiles(const std::vector<int>& files, std::vector<FileDescriptor>& copies,
             posix_spawn_file_actions_t& actions) {
  const int count = static_cast<int>(files.size());
  for (int number = 0; number < count; ++number) {
    const FileDescriptor& copy = copies.emplace_back(fcntl(files[number], F_DUPFD_CLOEXEC, count));
    const int error =
        copy.is_open() ? posix_spawn_file_actions_adddup2(&actions, copy.get(), number) : errno;
    if (error != 0) return error;
  }
  return posix_spawn_file_actions_addclosefrom_np(&actions, count);
}

}  // namespace

std::vector<std::string> EnvironmentWith(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    if (!changes.contains(name)) environment.emplace_back(*entry);
  }
  for (const auto& [name, value] : changes) {
    if (!value.empty()) environment.push_back(absl::StrCat(name, "=", value));
  }
  return environment;
}

absl::StatusOr<pid_t> Spawn(SpawnOptions options) {
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_t actions;
  posix_spawnattr_init(&attributes);
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  };

  SetAttributes(options, attributes);
  std::vector<FileDescriptor> copies;
  int error = SetFiles(options.files, copies, actions);
  pid_t pid = 0;
  if (error == 0) {
    error = posix_spawnp(&pid, options.program.c_str(), &actions, &attributes,
                         Pointers(options.argv).data(), Pointers(options.environment).data());
  }
  if (error != 0) return SystemError(error, absl::StrCat("cannot start ", options.program));
  return pid;
}

}  // namespace towline
