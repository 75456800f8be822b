// A user's program with the command runner in it, for tests that kill it: command_worker ADDRESS.

#include <fcntl.h>
#include <pthread.h>

#include <csignal>

#include "worker/command.h"
#include "worker/worker.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;

  // What programs do, and commands must not inherit.
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  if (std::signal(SIGPIPE, SIG_IGN) == SIG_ERR || std::signal(SIGCHLD, SIG_IGN) == SIG_ERR ||
      open("/dev/zero", O_RDONLY) < 0) {
    return 2;
  }

  towline::Worker worker({.endpoint = {.address = argv[1], .token = "any"}, .slots = 1});
  return towline::HandleCommands(worker).ok() && worker.Run().ok() ? 0 : 1;
}
