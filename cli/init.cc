#include "cli/init.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "cli/shell/subcommand.h"

namespace towline::cli {
namespace {

// A terminal sends these to the child too, and a second Ctrl-C means more than the first.
bool IsFromKeyboard(const siginfo_t& signal) {
  return signal.si_code == SI_KERNEL && (signal.si_signo == SIGINT || signal.si_signo == SIGQUIT);
}

// `signals` are blocked, which keeps Linux from dropping them.
[[noreturn]] void ActAsInit(pid_t child, const sigset_t& signals) {
  while (true) {
    siginfo_t signal = {};
    if (sigwaitinfo(&signals, &signal) < 0 || IsFromKeyboard(signal)) continue;
    if (signal.si_signo != SIGCHLD) kill(child, signal.si_signo);
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended != child) continue;
      _exit(WIFEXITED(status) ? WEXITSTATUS(status) : kExitSignal + WTERMSIG(status));
    }
  }
}

}  // namespace

void ForkIfProcessOne() {
  if (getpid() != 1) return;
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::signal(SIGCHLD, SIG_DFL);  // Were it ignored, the child's status would be lost.
  const pid_t child = fork();
  if (child > 0) ActAsInit(child, all);
  if (child < 0) {
    std::perror("towline: cannot fork");
    _exit(kExitRefused);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace towline::cli
