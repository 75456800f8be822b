// What a container expects of its first process.

#ifndef TOWLINE_CLI_INIT_H_
#define TOWLINE_CLI_INIT_H_

namespace towline::cli {

// Linux gives process 1 every orphan to reap, and drops the signals that it has no handler for. So
// if this is process 1, only a child returns from here, as an ordinary process. The parent passes
// signals on to it, reaps, and exits with the child's status, or 128 plus the signal that ended it.
//
// Call it before there is a second thread. It needs no static constructor to have run.
void ForkIfProcessOne();

}  // namespace towline::cli

#endif  // TOWLINE_CLI_INIT_H_
