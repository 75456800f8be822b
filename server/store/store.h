#ifndef TOWLINE_SERVER_STORE_STORE_H_
#define TOWLINE_SERVER_STORE_STORE_H_

#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/row.h"

namespace towline {

// The version of all that is stored: the tables, the records and the pages. A store is stamped with
// it, and one with a higher version is refused.
inline constexpr int kFormatVersion = 2;

// Keeps the core's rows, each with checksums, and never returns one that has changed: that is
// DATA_LOSS. After any other error, close the store and open it again. Not thread-safe.
class Store {
 public:
  virtual ~Store() = default;

  // Calls `visit` for every row, in the order of ids and without its page. Stops at an error.
  virtual absl::Status Scan(absl::FunctionRef<absl::Status(const core::Row&)> visit) = 0;

  // OK means durable. After an error the transaction may or may not have been applied.
  virtual absl::Status Commit(const core::Transaction& transaction) = 0;

  // Does upkeep that is due, and that a later Commit would otherwise wait for. Call it once the
  // news of a commit is out.
  virtual absl::Status KeepUp() { return absl::OkStatus(); }

  // NOT_FOUND if there is no such row.
  virtual absl::StatusOr<std::string> ReadPage(core::RowId row) = 0;

  // Gives a little of the room of erased rows back to the system. Returns whether there is more.
  virtual absl::StatusOr<bool> Shrink() = 0;

  // Erases the rows at which Scan would fail, and all other rows of their owners. Returns how many
  // were damaged.
  virtual absl::StatusOr<uint64_t> DropDamaged() = 0;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_STORE_H_
