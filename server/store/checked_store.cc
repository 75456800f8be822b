#include "server/store/checked_store.h"

#include <xxhash.h>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"

namespace towline {
namespace {

int64_t Checksum(absl::string_view bytes, uint64_t id, uint64_t owner) {
  constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
  return static_cast<int64_t>(
      XXH3_64bits_withSeed(bytes.data(), bytes.size(), id + owner * kOddMultiplier));
}

}  // namespace

int64_t CheckedStore::RecordChecksum(const core::Row& row) {
  return Checksum(row.record, row.id, row.owner);
}

int64_t CheckedStore::PageChecksum(core::RowId row, absl::string_view page) {
  return Checksum(page, row, 0);
}

absl::StatusOr<std::string> CheckedStore::CheckPage(core::RowId row, absl::string_view page,
                                                    int64_t checksum) {
  if (checksum != PageChecksum(row, page)) return absl::DataLossError("its checksum is wrong");
  return std::string(page);
}

absl::Status CheckedStore::Scan(absl::FunctionRef<absl::Status(const core::Row&)> visit) {
  return ScanAll([&](const core::Row& row, int64_t checksum) {
    if (checksum == RecordChecksum(row)) return visit(row);
    return absl::DataLossError(absl::StrCat("row ", row.id, " of ", name_,
                                            " is damaged. Restore a backup, or start once with ",
                                            "--drop-damaged to delete its group, topic or queue (",
                                            row.owner, ") and keep the others"));
  });
}

absl::StatusOr<uint64_t> CheckedStore::DropDamaged() {
  core::Transaction drop;
  absl::flat_hash_set<uint64_t> owners;
  TOWLINE_RETURN_IF_ERROR(ScanAll([&](const core::Row& row, int64_t checksum) {
    if (checksum == RecordChecksum(row)) return absl::OkStatus();
    drop.erases.push_back(row.id);
    if (row.owner != 0) owners.insert(row.owner);
    return absl::OkStatus();
  }));
  const uint64_t damaged = drop.erases.size();
  TOWLINE_RETURN_IF_ERROR(ScanAll([&](const core::Row& row, int64_t /*checksum*/) {
    if (owners.contains(row.owner)) drop.erases.push_back(row.id);
    return absl::OkStatus();
  }));
  TOWLINE_RETURN_IF_ERROR(Commit(drop));
  return damaged;
}

absl::Status CheckFormatVersion(absl::string_view store, int64_t version) {
  if (version <= kFormatVersion) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(store, " has format version ", version,
                                                    ", and this Towline reads up to ",
                                                    kFormatVersion, "; use a newer release"));
}

}  // namespace towline
