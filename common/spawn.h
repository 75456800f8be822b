// Starting other programs. A process that uses gRPC must not fork, so this is the only way.

#ifndef TOWLINE_COMMON_SPAWN_H_
#define TOWLINE_COMMON_SPAWN_H_

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace towline {

// This process's environment as "NAME=VALUE", with `changes` in it. An empty value removes one.
std::vector<std::string> EnvironmentWith(const std::map<std::string, std::string>& changes);

struct SpawnOptions {
  // Without a slash it is looked up in $PATH.
  std::string program;
  std::vector<std::string> argv;
  std::vector<std::string> environment;

  // The child's descriptors, from 0. It gets no others.
  std::vector<int> files;

  bool leads_group = false;

  // Every signal is blocked, and has its default action. Otherwise none is blocked, and SIGINT,
  // SIGTERM and SIGPIPE have theirs.
  bool blocks_signals = false;
};

// Returns the id of the child, which the caller must wait for. Errors are those of SystemError.
absl::StatusOr<pid_t> Spawn(SpawnOptions options);

}  // namespace towline

#endif  // TOWLINE_COMMON_SPAWN_H_
