#ifndef TOWLINE_WORKER_EXEC_OUTPUT_H_
#define TOWLINE_WORKER_EXEC_OUTPUT_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "client/command/encoding.h"
#include "towline/v1/command.pb.h"
#include "worker/machine/spool.h"

namespace towline::internal {

// All that a program writes to its two streams. Not thread-safe.
class CommandOutput {
 public:
  // RESOURCE_EXHAUSTED if the two would not fit in a blob together, or the disk is nearly full.
  absl::Status Append(v1::OutputStream stream, absl::string_view piece);

  // Returns `result` with the streams. It refers to this object.
  Parcel MakeParcel(const v1::CommandResult& result) const;

 private:
  absl::Status CheckRoom(size_t more_bytes) const;

  Spool stdout_;
  Spool stderr_;
};

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_EXEC_OUTPUT_H_
