// Helpers for passing statuses upwards.

#ifndef TOWLINE_COMMON_STATUS_H_
#define TOWLINE_COMMON_STATUS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

#define TOWLINE_RETURN_IF_ERROR(expression)                                   \
  do {                                                                        \
    if (::absl::Status towline_status = (expression); !towline_status.ok()) { \
      return towline_status;                                                  \
    }                                                                         \
  } while (false)

// TOWLINE_ASSIGN_OR_RETURN(int port, ParsePort(text));
#define TOWLINE_ASSIGN_OR_RETURN(target, expression) \
  TOWLINE_ASSIGN_OR_RETURN_VIA(TOWLINE_JOIN(towline_status_or_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define TOWLINE_ASSIGN_OR_RETURN_VIA(holder, target, expression) \
  auto holder = (expression);                                    \
  if (!holder.ok()) return std::move(holder).status();           \
  target = *std::move(holder)
// NOLINTEND(bugprone-macro-parentheses)

#define TOWLINE_JOIN(a, b) TOWLINE_JOIN_EXPANDED(a, b)
#define TOWLINE_JOIN_EXPANDED(a, b) a##b

namespace towline {

// Returns `status` with the message "context: message". OK stays OK.
absl::Status WithContext(const absl::Status& status, absl::string_view context);

// Returns a status for the `errno` of a failed system call: "context: No such file or directory".
absl::Status SystemError(int error_number, absl::string_view context);

// Whether `status` came from SystemError with that number, whatever context it has been given
// since.
bool IsSystemError(const absl::Status& status, int error_number);

// UNKNOWN, with the text of the exception that is being handled. Only for a `catch` block.
absl::Status CurrentException();

}  // namespace towline

#endif  // TOWLINE_COMMON_STATUS_H_
