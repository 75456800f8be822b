#ifndef TOWLINE_SERVER_STORE_CHECKED_STORE_H_
#define TOWLINE_SERVER_STORE_CHECKED_STORE_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/strings/string_view.h"
#include "server/store/store.h"

namespace towline {

// What all databases have in common: the checksums, and what follows from a wrong one.
class CheckedStore : public Store {
 public:
  absl::Status Scan(absl::FunctionRef<absl::Status(const core::Row&)> visit) final;
  absl::StatusOr<uint64_t> DropDamaged() final;

 protected:
  using Visitor = absl::FunctionRef<absl::Status(const core::Row&, int64_t record_checksum)>;

  // `name` is for messages.
  explicit CheckedStore(std::string name) : name_(std::move(name)) {}

  // Each ties the bytes to their row, so a damaged id or owner is noticed as well.
  static int64_t RecordChecksum(const core::Row& row);
  static int64_t PageChecksum(core::RowId row, absl::string_view page);

  static absl::string_view PageOf(const core::Row& row) {
    return row.page == nullptr ? absl::string_view() : *row.page;
  }

  // What goes into the table of rows. The record of a secret row is kept apart.
  static absl::string_view PlainRecordOf(const core::Row& row) {
    return row.secret ? absl::string_view() : row.record;
  }

  static absl::StatusOr<std::string> CheckPage(core::RowId row, absl::string_view page,
                                               int64_t checksum);

  // As Scan, with the checksum that is stored.
  virtual absl::Status ScanAll(Visitor visit) = 0;

  const std::string& name() const { return name_; }

 private:
  const std::string name_;
};

// The refusal of a store that a later release has written, or OK.
absl::Status CheckFormatVersion(absl::string_view store, int64_t version);

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_CHECKED_STORE_H_
