#ifndef TOWLINE_COMMON_PROGRAM_H_
#define TOWLINE_COMMON_PROGRAM_H_

namespace towline {

// Sets up what belongs to a whole process: logging to stderr, names in stack traces, and the
// settings of Abseil and malloc that suit large batches. Call it first in `main`, and never from a
// library. A program that does not call it still works.
void InitProgram(const char* program_name);

// Gives the memory that is free back to the system. It can take milliseconds.
void ReleaseFreeMemory();

// For a process with many connections: each takes a descriptor, and the usual soft limit is 1,024.
void RaiseOpenFileLimit();

// Whether this process ignores a signal, as it does SIGHUP under nohup.
bool IsIgnored(int signal);

}  // namespace towline

#endif  // TOWLINE_COMMON_PROGRAM_H_
