#ifndef TOWLINE_WORKER_RUNTIME_EXCEPTIONS_H_
#define TOWLINE_WORKER_RUNTIME_EXCEPTIONS_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace towline::internal {

// Calls a user's function and returns its status. An exception becomes UNKNOWN with its type and
// text, and `stack_trace` is set to the frames from its throw up to here, one on a line. A function
// that does not throw pays nothing for this.
absl::Status CatchExceptions(absl::FunctionRef<absl::Status()> function, std::string& stack_trace);

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_RUNTIME_EXCEPTIONS_H_
