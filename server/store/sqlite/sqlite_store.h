#ifndef TOWLINE_SERVER_STORE_SQLITE_SQLITE_STORE_H_
#define TOWLINE_SERVER_STORE_SQLITE_SQLITE_STORE_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/store/sqlite/folder_owner.h"
#include "server/store/store.h"

namespace towline {

// Opens the database of a data folder, whose path must be absolute. It creates or upgrades it as
// needed. Only one store may have it open at a time, and `check` says whether that is still this
// one. Without `sync`, a commit survives the death of the process but not of the machine.
absl::StatusOr<std::unique_ptr<Store>> OpenSqliteStore(const std::string& folder, bool sync,
                                                       FolderCheck check);

// Opens the database for reading, as it is now, whatever another process of this machine then
// writes to it. It reads an earlier format as it is.
absl::StatusOr<std::unique_ptr<Store>> OpenSqliteSnapshot(const std::string& folder,
                                                          FolderCheck check);

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_SQLITE_SQLITE_STORE_H_
