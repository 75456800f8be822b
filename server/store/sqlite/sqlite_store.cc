#include "server/store/sqlite/sqlite_store.h"

#include <sqlite3.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/store/checked_store.h"
#include "server/store/sqlite/data_folder.h"
#include "server/store/sqlite/secret_files.h"

namespace towline {
namespace {

// "Towl", in the file's header.
constexpr int64_t kApplicationId = 0x546F776C;

// What leads from each version of the format to the next. An empty database has version 0.
constexpr std::array<const char*, kFormatVersion> kUpgrades = {
    // The page comes last, so that reading the rest of a row does not walk its overflow pages.
    R"(CREATE TABLE rows (
      id INTEGER PRIMARY KEY,
      owner INTEGER NOT NULL,
      record_checksum INTEGER NOT NULL,
      page_checksum INTEGER NOT NULL,
      record BLOB NOT NULL,
      page BLOB);)",
    // The rows whose records are in SecretFiles, and empty here.
    "CREATE TABLE secrets (id INTEGER PRIMARY KEY);"};
static_assert(kUpgrades.back() != nullptr, "Add the upgrade to the new version.");

constexpr char kReadPage[] = "SELECT page_checksum, page FROM rows WHERE id = ?";

// Shrink frees this many pages at a time, and only while at least as many are free.
constexpr int kShrinkStepPages = 256;

// No commit can pass a checkpoint, so one comes after a few commits' worth of bytes, within these
// bounds. Small commits mostly rewrite the same pages, which a checkpoint copies once.
constexpr size_t kCommitsPerCheckpoint = 3;
constexpr size_t kLeastCheckpointBytes = 512 * kKiB;
constexpr size_t kMostCheckpointBytes = 4 * kMiB;
constexpr size_t kCommitOverheadBytes = 2 * kKiB;

struct Closer {
  void operator()(sqlite3* database) const { sqlite3_close(database); }
  void operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }
};
using Statement = std::unique_ptr<sqlite3_stmt, Closer>;

absl::string_view BlobColumn(sqlite3_stmt* row, int column) {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(row, column));
  return {bytes, static_cast<size_t>(sqlite3_column_bytes(row, column))};
}

void BindBlob(const Statement& statement, int parameter, absl::string_view bytes) {
  sqlite3_bind_blob64(statement.get(), parameter, bytes.empty() ? "" : bytes.data(), bytes.size(),
                      SQLITE_STATIC);
}

void BindId(const Statement& statement, int parameter, uint64_t id) {
  sqlite3_bind_int64(statement.get(), parameter, static_cast<int64_t>(id));
}

class SqliteStore final : public CheckedStore {
 public:
  SqliteStore(const std::string& folder, bool sync, FolderCheck check)
      : CheckedStore(DatabasePath(folder)),
        sync_(sync),
        check_(std::move(check)),
        secret_files_(SecretsPath(folder), sync) {}

  ~SqliteStore() override {
    if (database_ == nullptr) return;
    // Closing removes the log by its name, which may be a successor's by then. So the slow part
    // comes before the last check.
    if (commit_ != nullptr) Checkpoint().IgnoreError();
    if (!check_().ok()) {
      sqlite3_db_config(database_.get(), SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
    }
  }

  absl::Status Open() {
    TOWLINE_RETURN_IF_ERROR(Connect(SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE));
    // Nothing is written before it is known to be ours, and of a format that we know.
    TOWLINE_ASSIGN_OR_RETURN(const int64_t version, CheckFormat());
    TOWLINE_ASSIGN_OR_RETURN(std::vector<core::RowId> files, secret_files_.List());
    TOWLINE_RETURN_IF_ERROR(check_());
    TOWLINE_RETURN_IF_ERROR(
        Execute(sync_ ? "PRAGMA synchronous = FULL" : "PRAGMA synchronous = OFF"));
    if (version < kFormatVersion) TOWLINE_RETURN_IF_ERROR(Upgrade(version));
    // Debian's SQLite would overwrite deleted rows, which makes a release 18 times slower. The
    // checkpoint writes again whatever a failed sync may have left only in the kernel's cache.
    TOWLINE_RETURN_IF_ERROR(Execute(R"(
        PRAGMA journal_mode = WAL;
        PRAGMA secure_delete = OFF;
        PRAGMA wal_autocheckpoint = 1024;
        PRAGMA journal_size_limit = 16777216;
        PRAGMA wal_checkpoint(TRUNCATE);)"));
    // A crash can leave the file of a row that was not put, or that was erased.
    TOWLINE_RETURN_IF_ERROR(FindSecretRows());
    std::erase_if(files, [this](core::RowId row) { return secret_rows_.contains(row); });
    TOWLINE_RETURN_IF_ERROR(secret_files_.Erase(files));
    return PrepareAll();
  }

  absl::Status OpenSnapshot() {
    TOWLINE_RETURN_IF_ERROR(Connect(SQLITE_OPEN_READWRITE));
    // The first read fixes what all later ones see.
    TOWLINE_RETURN_IF_ERROR(Execute("PRAGMA query_only = ON; BEGIN"));
    TOWLINE_ASSIGN_OR_RETURN(const int64_t version, CheckFormat());
    if (version >= 2) TOWLINE_RETURN_IF_ERROR(HoldSecrets());
    TOWLINE_ASSIGN_OR_RETURN(read_, Prepare(kReadPage));
    return absl::OkStatus();
  }

  absl::Status Commit(const core::Transaction& transaction) override {
    TOWLINE_RETURN_IF_ERROR(check_());
    TOWLINE_RETURN_IF_ERROR(secret_files_.Write(transaction.puts));
    TOWLINE_RETURN_IF_ERROR(Run(begin_));
    commit_bytes_ = kCommitOverheadBytes;
    for (const core::Row& row : transaction.puts) TOWLINE_RETURN_IF_ERROR(Put(row));
    std::vector<core::RowId> erased_secrets;
    for (const core::RowId row : transaction.erases) {
      BindId(erase_, 1, row);
      TOWLINE_RETURN_IF_ERROR(Run(erase_));
      if (secret_rows_.erase(row) == 0) continue;
      erased_secrets.push_back(row);
      BindId(erase_secret_, 1, row);
      TOWLINE_RETURN_IF_ERROR(Run(erase_secret_));
    }
    logged_bytes_ += commit_bytes_;
    TOWLINE_RETURN_IF_ERROR(Run(commit_));
    // Only now is it certain that any successor has this commit.
    TOWLINE_RETURN_IF_ERROR(check_());
    return secret_files_.Erase(erased_secrets);
  }

  absl::Status KeepUp() override {
    const size_t due_bytes = std::clamp(kCommitsPerCheckpoint * commit_bytes_,
                                        kLeastCheckpointBytes, kMostCheckpointBytes);
    if (logged_bytes_ < due_bytes) return absl::OkStatus();
    logged_bytes_ = 0;
    return Checkpoint();
  }

  absl::StatusOr<std::string> ReadPage(core::RowId id) override {
    absl::StatusOr<std::string> page = absl::NotFoundError("the row is missing");
    BindId(read_, 1, id);
    TOWLINE_RETURN_IF_ERROR(Run(read_, [&](sqlite3_stmt* row) {
      page = CheckPage(id, BlobColumn(row, 1), sqlite3_column_int64(row, 0));
      return absl::OkStatus();
    }));
    return page;
  }

  absl::StatusOr<bool> Shrink() override {
    TOWLINE_ASSIGN_OR_RETURN(const int64_t free_pages, QueryNumber("PRAGMA freelist_count"));
    if (free_pages < kShrinkStepPages) return false;
    TOWLINE_RETURN_IF_ERROR(check_());
    TOWLINE_RETURN_IF_ERROR(
        Execute(absl::StrCat("PRAGMA incremental_vacuum(", kShrinkStepPages, ")")));
    if (free_pages >= int64_t{2} * kShrinkStepPages) return true;
    // The file gets shorter only at a checkpoint.
    TOWLINE_RETURN_IF_ERROR(Checkpoint());
    return false;
  }

 private:
  absl::Status Connect(int flags) {
    TOWLINE_RETURN_IF_ERROR(check_());
    sqlite3* database = nullptr;
    const int code =
        sqlite3_open_v2(name().c_str(), &database, flags | SQLITE_OPEN_NOMUTEX, nullptr);
    database_.reset(database);
    if (code != SQLITE_OK) return Error();
    sqlite3_busy_timeout(database, /*ms=*/5000);  // Somebody may be looking at the file.
    return absl::OkStatus();
  }

  absl::Status PrepareAll() {
    TOWLINE_ASSIGN_OR_RETURN(begin_, Prepare("BEGIN IMMEDIATE"));
    TOWLINE_ASSIGN_OR_RETURN(commit_, Prepare("COMMIT"));
    TOWLINE_ASSIGN_OR_RETURN(put_,
                             Prepare("INSERT OR REPLACE INTO rows VALUES (?, ?, ?, ?, ?, ?)"));
    TOWLINE_ASSIGN_OR_RETURN(erase_, Prepare("DELETE FROM rows WHERE id = ?"));
    TOWLINE_ASSIGN_OR_RETURN(put_secret_, Prepare("INSERT OR IGNORE INTO secrets VALUES (?)"));
    TOWLINE_ASSIGN_OR_RETURN(erase_secret_, Prepare("DELETE FROM secrets WHERE id = ?"));
    TOWLINE_ASSIGN_OR_RETURN(read_, Prepare(kReadPage));
    return absl::OkStatus();
  }

  // Returns its version.
  absl::StatusOr<int64_t> CheckFormat() {
    TOWLINE_ASSIGN_OR_RETURN(const int64_t tables,
                             QueryNumber("SELECT count(*) FROM sqlite_schema"));
    TOWLINE_ASSIGN_OR_RETURN(const int64_t application, QueryNumber("PRAGMA application_id"));
    TOWLINE_ASSIGN_OR_RETURN(const int64_t version, QueryNumber("PRAGMA user_version"));
    if (tables == 0 && application == 0) return 0;
    if (application != kApplicationId || version < 1) {
      return absl::FailedPreconditionError(
          absl::StrCat(name(), " is another program's database; choose another data folder"));
    }
    TOWLINE_RETURN_IF_ERROR(CheckFormatVersion(name(), version));
    return version;
  }

  absl::Status Upgrade(int64_t version) {
    std::string sql = version == 0
                          ? "PRAGMA page_size = 8192; PRAGMA auto_vacuum = INCREMENTAL; BEGIN;"
                          : "BEGIN;";
    for (; version < kFormatVersion; ++version) sql += kUpgrades[version];
    return Execute(absl::StrCat(sql, "PRAGMA application_id = ", kApplicationId,
                                "; PRAGMA user_version = ", kFormatVersion, "; COMMIT;"));
  }

  absl::Status Put(const core::Row& row) {
    BindId(put_, 1, row.id);
    BindId(put_, 2, row.owner);
    sqlite3_bind_int64(put_.get(), 3, RecordChecksum(row));
    sqlite3_bind_int64(put_.get(), 4, PageChecksum(row.id, PageOf(row)));
    BindBlob(put_, 5, PlainRecordOf(row));
    BindBlob(put_, 6, PageOf(row));
    TOWLINE_RETURN_IF_ERROR(Run(put_));
    commit_bytes_ += PlainRecordOf(row).size() + PageOf(row).size();
    if (!row.secret) return absl::OkStatus();
    secret_rows_.insert(row.id);
    BindId(put_secret_, 1, row.id);
    return Run(put_secret_);
  }

  absl::Status Checkpoint() {
    TOWLINE_RETURN_IF_ERROR(check_());
    return Execute("PRAGMA wal_checkpoint(PASSIVE)");
  }

  absl::Status FindSecretRows() {
    secret_rows_.clear();
    TOWLINE_ASSIGN_OR_RETURN(const Statement query, Prepare("SELECT id FROM secrets"));
    return Run(query, [this](sqlite3_stmt* row) {
      secret_rows_.insert(sqlite3_column_int64(row, 0));
      return absl::OkStatus();
    });
  }

  // The writer removes files whatever a snapshot still needs, so they are read at once. If one has
  // gone, the snapshot moves on to a later instant. Each round reads only the files that are new,
  // and a row that outlasts its file by a round is damaged.
  absl::Status HoldSecrets() {
    constexpr int kMostRounds = 1000;
    for (int round = 0; round < kMostRounds; ++round) {
      TOWLINE_RETURN_IF_ERROR(FindSecretRows());
      bool has_all = true;
      for (const core::RowId row : secret_rows_) {
        if (held_secrets_.contains(row)) continue;
        TOWLINE_ASSIGN_OR_RETURN(held_secrets_[row], secret_files_.Read(row));
        has_all &= !held_secrets_[row].empty();
      }
      if (has_all) return absl::OkStatus();
      TOWLINE_RETURN_IF_ERROR(Execute("COMMIT; BEGIN"));
    }
    return absl::AbortedError(absl::StrCat(name(), " changes too quickly to be read; try again"));
  }

  absl::Status ScanAll(Visitor visit) override {
    TOWLINE_ASSIGN_OR_RETURN(
        const Statement scan,
        Prepare("SELECT id, owner, record_checksum, record FROM rows ORDER BY id"));
    core::Row row;
    return Run(scan, [&](sqlite3_stmt* columns) -> absl::Status {
      row.id = sqlite3_column_int64(columns, 0);
      row.owner = sqlite3_column_int64(columns, 1);
      row.secret = secret_rows_.contains(row.id);
      if (!row.secret) {
        row.record = std::string(BlobColumn(columns, 3));
      } else if (const auto held = held_secrets_.find(row.id); held != held_secrets_.end()) {
        row.record = held->second;
      } else {
        TOWLINE_ASSIGN_OR_RETURN(row.record, secret_files_.Read(row.id));
      }
      return visit(row, sqlite3_column_int64(columns, 2));
    });
  }

  absl::StatusOr<Statement> Prepare(const char* sql) {
    sqlite3_stmt* statement = nullptr;
    if (sqlite3_prepare_v2(database_.get(), sql, -1, &statement, nullptr) != SQLITE_OK)
      return Error();
    return Statement(statement);
  }

  absl::Status Run(const Statement& statement,
                   absl::FunctionRef<absl::Status(sqlite3_stmt*)> on_row) {
    const absl::Cleanup reset = [&statement] { sqlite3_reset(statement.get()); };
    int code = 0;
    while ((code = sqlite3_step(statement.get())) == SQLITE_ROW) {
      TOWLINE_RETURN_IF_ERROR(on_row(statement.get()));
    }
    return code == SQLITE_DONE ? absl::OkStatus() : Error();
  }

  absl::Status Run(const Statement& statement) {
    return Run(statement, [](sqlite3_stmt* /*row*/) { return absl::OkStatus(); });
  }

  absl::Status Execute(const std::string& sql) {
    const int code = sqlite3_exec(database_.get(), sql.c_str(), nullptr, nullptr, nullptr);
    return code == SQLITE_OK ? absl::OkStatus() : Error();
  }

  absl::StatusOr<int64_t> QueryNumber(const char* sql) {
    TOWLINE_ASSIGN_OR_RETURN(const Statement query, Prepare(sql));
    int64_t number = 0;
    TOWLINE_RETURN_IF_ERROR(Run(query, [&number](sqlite3_stmt* row) {
      number = sqlite3_column_int64(row, 0);
      return absl::OkStatus();
    }));
    return number;
  }

  // Describes the failure of the latest call.
  absl::Status Error() const {
    const int code = sqlite3_errcode(database_.get());
    std::string message = absl::StrCat(name(), ": ", sqlite3_errmsg(database_.get()));
    if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB) {
      return absl::DataLossError(absl::StrCat(
          message, ". Restore a backup, or save what can be saved with sqlite3's .recover"));
    }
    if (const int error = sqlite3_system_errno(database_.get());
        error != 0 && (code == SQLITE_IOERR || code == SQLITE_CANTOPEN)) {
      absl::StrAppend(&message, " (", std::generic_category().message(error), ")");
    }
    return absl::FailedPreconditionError(message);
  }

  const bool sync_;
  const FolderCheck check_;
  SecretFiles secret_files_;
  absl::flat_hash_set<core::RowId> secret_rows_;
  absl::flat_hash_map<core::RowId, std::string> held_secrets_;  // Of a snapshot.

  std::unique_ptr<sqlite3, Closer> database_;
  Statement begin_;
  Statement commit_;
  Statement put_;
  Statement erase_;
  Statement put_secret_;
  Statement erase_secret_;
  Statement read_;
  size_t commit_bytes_ = 0;  // Of the last commit.
  size_t logged_bytes_ = 0;  // Since KeepUp's last checkpoint.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenSqliteStore(const std::string& folder, bool sync,
                                                       FolderCheck check) {
  auto store = std::make_unique<SqliteStore>(folder, sync, std::move(check));
  TOWLINE_RETURN_IF_ERROR(store->Open());
  return store;
}

absl::StatusOr<std::unique_ptr<Store>> OpenSqliteSnapshot(const std::string& folder,
                                                          FolderCheck check) {
  auto store = std::make_unique<SqliteStore>(std::filesystem::absolute(folder), /*sync=*/false,
                                             std::move(check));
  TOWLINE_RETURN_IF_ERROR(store->OpenSnapshot());
  return store;
}

}  // namespace towline
