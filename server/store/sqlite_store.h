#ifndef TOWLINE_SERVER_STORE_SQLITE_STORE_H_
#define TOWLINE_SERVER_STORE_SQLITE_STORE_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/store/store.h"

namespace towline {

// Opens the SQLite database at `path`, or creates it. Only one store may have it open at a time.
// Without `sync`, a commit survives the death of the process but not of the machine.
absl::StatusOr<std::unique_ptr<Store>> OpenSqliteStore(const std::string& path, bool sync);

// Opens the database for reading, as it is now, whatever another process then writes to it.
absl::StatusOr<std::unique_ptr<Store>> OpenSqliteSnapshot(const std::string& path);

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_SQLITE_STORE_H_
