#include <glog/logging.h>
#include <sqlite3.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/limits.h"
#include "common/text.h"
#include "server/store/blobs/blob_files.h"
#include "server/store/blobs/blob_store.h"
#include "server/store/places/placement.h"
#include "server/store/postgres/postgres_connection.h"
#include "server/store/s3/catalog.h"
#include "server/store/sqlite/copy.h"
#include "server/store/sqlite/data_folder.h"
#include "server/store/sqlite/folder_lease.h"
#include "server/store/sqlite/folder_owner.h"
#include "server/store/sqlite/sqlite_store.h"
#include "server/store/storage.h"
#include "tests/support/status_matchers.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::_;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using ::testing::SizeIs;
using ::testing::Values;

std::string NameOf(const ::testing::TestParamInfo<std::string>& info) { return info.param; }

core::Row MakeRow(core::RowId id, uint64_t owner, std::string record, std::string page = "") {
  return {id, owner, std::move(record), std::make_shared<std::string>(std::move(page))};
}

core::Row SecretRow(core::RowId id, uint64_t owner, std::string record) {
  return {.id = id, .owner = owner, .record = std::move(record), .secret = true};
}

// The bytes of every file in a folder, one after another.
std::string BytesIn(const std::string& folder) {
  std::ostringstream bytes;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file() && entry.file_size() > 0)
      bytes << std::ifstream(entry.path()).rdbuf();
  }
  return bytes.str();
}

// The URL of a server that ends with this process.
const std::string& PostgresUrl() {
  static const auto* const kUrl = [] {
    // NOLINTNEXTLINE(bugprone-command-processor)
    FILE* server = popen("exec /usr/bin/python3 tests/e2e/postgres.py", "re");
    std::array<char, 256> line{};
    CHECK(fgets(line.data(), line.size(), server) != nullptr) << "PostgreSQL did not start";
    CHECK(postgres::LoadLibrary().ok());
    static FILE* const kServer = server;
    std::atexit([] { pclose(kServer); });
    return new std::string(absl::StripAsciiWhitespace(line.data()));
  }();
  return *kUrl;
}

// The same suite for SQLite and PostgreSQL.
class AnyStore : public ::testing::TestWithParam<std::string> {
 protected:
  static bool is_postgres() { return GetParam() == "postgres"; }

  void SetUp() override {
    if (is_postgres()) {
      const std::string schema = "test" + RandomId();
      place_ = absl::StrCat(PostgresUrl(), "?options=-csearch_path%3D", schema);
      Tamper("CREATE SCHEMA " + schema);
    }
    ASSERT_OK(Reopen());
  }

  absl::StatusOr<std::unique_ptr<Storage>> OpenStorage() const {
    return is_postgres() ? OpenPostgresStorage(place_, "the test") : OpenFolderStorage(place_);
  }

  absl::Status Reopen() {
    shelf_.reset();
    store_.reset();
    storage_.reset();
    TOWLINE_ASSIGN_OR_RETURN(storage_, OpenStorage());
    TOWLINE_ASSIGN_OR_RETURN(store_, storage_->Acquire());
    TOWLINE_ASSIGN_OR_RETURN(shelf_, storage_->TakeBlobs());
    return absl::OkStatus();
  }

  // Changes the database behind the store's back. ROWS stands for the table.
  void Tamper(std::string sql) const {
    absl::StrReplaceAll({{"ROWS", is_postgres() ? "towline_rows" : "rows"}}, &sql);
    if (is_postgres()) {
      const postgres::Database database{.url = place_, .application = "tamperer"};
      EXPECT_OK(postgres::Connection(database).Run(sql.c_str()));
      return;
    }
    sqlite3* database = nullptr;
    sqlite3_open(DatabasePath(place_).c_str(), &database);
    EXPECT_EQ(sqlite3_exec(database, sql.c_str(), nullptr, nullptr, nullptr), SQLITE_OK) << sql;
    sqlite3_close(database);
  }

  absl::StatusOr<std::map<core::RowId, std::string>> Records() {
    std::map<core::RowId, std::string> records;
    TOWLINE_RETURN_IF_ERROR(store_->Scan([&records](const core::Row& row) {
      EXPECT_TRUE(records.empty() || records.rbegin()->first < row.id);
      records[row.id] = row.record;
      return absl::OkStatus();
    }));
    return records;
  }

  static std::map<core::RowId, std::string> SecretsOf(Store& store) {
    std::map<core::RowId, std::string> secrets;
    EXPECT_OK(store.Scan([&secrets](const core::Row& row) {
      if (row.secret) secrets[row.id] = row.record;
      return absl::OkStatus();
    }));
    return secrets;
  }

  std::string place_ = ::testing::TempDir() + RandomId();
  std::unique_ptr<Storage> storage_;
  std::unique_ptr<Store> store_;
  std::shared_ptr<BlobShelf> shelf_;
};

class OnlySqlite : public AnyStore {};
class OnlyPostgres : public AnyStore {};

TEST_P(AnyStore, KeepsPutsThenErasesAcrossAReopening) {
  const std::string binary("a\0\xFF", 3);
  ASSERT_OK(store_->Commit({.puts = {MakeRow(2, 0, "old"), MakeRow(3, 2, binary, binary)}}));
  ASSERT_OK(store_->Commit({.puts = {{.id = 2}, MakeRow(4, 2, "brief")}, .erases = {4, 99}}));
  ASSERT_OK(Reopen());
  EXPECT_THAT(Records().value(), ElementsAre(Pair(2, ""), Pair(3, binary)));
  EXPECT_EQ(store_->ReadPage(3).value(), binary);
  EXPECT_THAT(store_->ReadPage(4), FailsWith(kNotFound, ""));
}

TEST_P(AnyStore, KeepsTheLastPutOfEachOfManyRows) {
  core::Transaction transaction;
  for (const char* record : {"old", "new"}) {
    for (core::RowId id = 2500; id > 0; --id) transaction.puts.push_back(MakeRow(id, 1, record));
  }
  transaction.puts.push_back(MakeRow(INT64_MAX, 1, "new", std::string(5 * kMiB, 'x')));
  ASSERT_OK(store_->Commit(transaction));
  ASSERT_OK(store_->Commit({}));
  EXPECT_THAT(Records().value(), AllOf(SizeIs(2501), Each(Pair(_, "new"))));
  EXPECT_THAT(store_->ReadPage(INT64_MAX).value(), SizeIs(5 * kMiB));
}

TEST_P(AnyStore, AFailedCommitLeavesNoneOfItsRows) {
  Tamper(is_postgres() ? "ALTER TABLE ROWS ADD CONSTRAINT \"no room\" CHECK (id <> 3)"
                       : "CREATE TRIGGER fault BEFORE INSERT ON ROWS WHEN new.id = 3 "
                         "BEGIN SELECT RAISE(FAIL, 'no room'); END");
  EXPECT_THAT(store_->Commit({.puts = {MakeRow(2, 0, "a"), MakeRow(3, 0, "b")}}),
              FailsWith(kFailedPrecondition, "no room"));
  ASSERT_OK(Reopen());
  EXPECT_THAT(Records().value(), IsEmpty());
}

TEST_P(AnyStore, NoticesAChangeToAnyColumn) {
  for (const char* change : {"record = 'y'", "owner = 8", "id = 9", "record_checksum = 1"}) {
    ASSERT_OK(store_->Commit({.puts = {MakeRow(3, 2, "x")}, .erases = {9}}));
    Tamper(absl::StrCat("UPDATE ROWS SET ", change));
    EXPECT_THAT(Records(), FailsWith(kDataLoss, "--drop-damaged")) << change;
  }
  ASSERT_OK(store_->Commit({.puts = {MakeRow(3, 2, "x", "page")}}));
  Tamper("UPDATE ROWS SET page = 'Page'");
  EXPECT_THAT(store_->ReadPage(3), FailsWith(kDataLoss, "checksum"));
}

TEST_P(AnyStore, DropsOnlyTheOwnersOfDamagedRows) {
  ASSERT_OK(store_->Commit({.puts = {MakeRow(1, 0, "a"), MakeRow(2, 0, "b"), MakeRow(3, 3, "c"),
                                     MakeRow(4, 3, "d"), MakeRow(5, 5, "e")}}));
  Tamper("UPDATE ROWS SET record = '?' WHERE id IN (2, 4)");
  EXPECT_EQ(store_->DropDamaged().value(), 2);
  EXPECT_THAT(Records().value(), ElementsAre(Pair(1, "a"), Pair(5, "e")));
}

TEST_P(AnyStore, RemembersWhichRowsAreSecret) {
  const std::string large(300 * kKiB, '\xFF');
  ASSERT_OK(store_->Commit({.puts = {SecretRow(2, 1, large), MakeRow(3, 1, "plain"),
                                     SecretRow(4, 1, "brief"), SecretRow(5, 1, "later")},
                            .erases = {4}}));
  ASSERT_OK(Reopen());
  ASSERT_OK(store_->Commit({.erases = {5}}));
  EXPECT_THAT(SecretsOf(*store_), ElementsAre(Pair(2, large)));
  EXPECT_THAT(Records().value(), ElementsAre(Pair(2, large), Pair(3, "plain")));
}

TEST_P(AnyStore, UpgradesVersion1) {
  ASSERT_OK(store_->Commit({.puts = {MakeRow(2, 0, "old")}}));
  Tamper(is_postgres() ? "DROP TABLE towline_secrets" : "DROP TABLE secrets");
  Tamper(is_postgres() ? "UPDATE towline_lease SET format_version = 1" : "PRAGMA user_version = 1");
  ASSERT_OK(Reopen());
  ASSERT_OK(store_->Commit({.puts = {SecretRow(3, 0, "new")}}));
  ASSERT_OK(Reopen());
  EXPECT_THAT(Records().value(), ElementsAre(Pair(2, "old"), Pair(3, "new")));
}

TEST_P(AnyStore, ACopyKeepsRowsSecret) {
  const std::string folder = ::testing::TempDir() + RandomId();
  ASSERT_OK_AND_ASSIGN(const auto source, OpenFolderStorage(folder));
  ASSERT_OK(source->Acquire().value()->Commit(
      {.puts = {SecretRow(2, 1, "hunter2"), MakeRow(3, 1, "plain")}}));
  store_.reset();
  ASSERT_OK(CopyFolder(folder, *storage_));
  ASSERT_OK(Reopen());
  EXPECT_THAT(SecretsOf(*store_), ElementsAre(Pair(2, "hunter2")));
}

TEST_P(OnlySqlite, AnErasedSecretIsInNoFileOnceItsCommitReturns) {
  const auto secret = [](core::RowId id) { return absl::StrCat("<secret ", id, ">"); };
  constexpr core::RowId kRowsPerRound = 20;
  constexpr core::RowId kLifetime = 7 * kRowsPerRound;
  for (core::RowId first = 1; first < 60 * kRowsPerRound; first += kRowsPerRound) {
    core::Transaction transaction;
    transaction.puts.push_back(SecretRow(first, 1, secret(first) + std::string(first * 9, 's')));
    for (core::RowId id = first; id < first + kRowsPerRound; ++id) {
      if (id != first) transaction.puts.push_back(MakeRow(id, 1, "row", std::string(id, 'p')));
      if (id > kLifetime && (id == first || id % 3 > 0))
        transaction.erases.push_back(id - kLifetime);
    }
    ASSERT_OK(store_->Commit(transaction));
    const std::string bytes = BytesIn(place_);
    EXPECT_TRUE(absl::StrContains(bytes, secret(first))) << first;
    EXPECT_FALSE(absl::StrContains(bytes, secret(first - kLifetime))) << first;
    ASSERT_OK(first % 7 == 0 ? Reopen() : store_->KeepUp());
  }
}

TEST_P(OnlySqlite, AFailedCommitNeitherKeepsNorErasesASecret) {
  ASSERT_OK(store_->Commit({.puts = {SecretRow(2, 0, "kept"), MakeRow(3, 0, "")}}));
  Tamper(
      "CREATE TRIGGER fault BEFORE DELETE ON ROWS WHEN old.id = 3 "
      "BEGIN SELECT RAISE(FAIL, 'no room'); END");
  EXPECT_THAT(store_->Commit({.puts = {SecretRow(4, 0, "hunter2")}, .erases = {2, 3}}),
              FailsWith(kFailedPrecondition, "no room"));
  ASSERT_OK(Reopen());
  EXPECT_THAT(SecretsOf(*store_), ElementsAre(Pair(2, "kept")));
  EXPECT_FALSE(absl::StrContains(BytesIn(place_), "hunter2"));
}

TEST_P(OnlySqlite, ASecretThatIsChangedOrMissingIsDamage) {
  ASSERT_OK(
      store_->Commit({.puts = {SecretRow(2, 2, "a"), SecretRow(3, 3, "b"), SecretRow(4, 4, "c")}}));
  std::filesystem::remove(SecretsPath(place_) + "/2");
  const auto copy = OpenFolderStorage(place_ + "-copy").value();
  EXPECT_THAT(CopyFolder(place_, *copy), FailsWith(kDataLoss, "row 2"));
  std::ofstream(SecretsPath(place_) + "/3") << "hunter2";
  EXPECT_EQ(store_->DropDamaged().value(), 2);
  EXPECT_THAT(Records().value(), ElementsAre(Pair(4, "c")));
  EXPECT_FALSE(absl::StrContains(BytesIn(place_), "hunter2"));
}

TEST_P(OnlySqlite, ACopyIsWholeWhileSecretsComeAndGo) {
  constexpr core::RowId kLive = 50;
  for (core::RowId id = 1; id <= kLive; ++id) {
    ASSERT_OK(store_->Commit({.puts = {SecretRow(id, 1, "s")}}));
  }
  const std::jthread writer([this](const std::stop_token& stop) {
    for (core::RowId id = 1; !stop.stop_requested(); ++id) {
      EXPECT_OK(store_->Commit({.puts = {SecretRow(id + kLive, 1, "s")}, .erases = {id}}));
    }
  });
  for (int i = 0; i < 10; ++i) {
    const auto copy = OpenFolderStorage(absl::StrCat(place_, "-", i), {.sync = false}).value();
    ASSERT_OK(CopyFolder(place_, *copy));
    EXPECT_THAT(SecretsOf(*copy->Acquire().value()), AllOf(SizeIs(kLive), Each(Pair(_, "s"))));
  }
}

TEST_P(OnlySqlite, EverythingIsForItsUserAlone) {
  const mode_t mask = umask(0);
  place_ += "-new";
  ASSERT_OK(Reopen());
  ASSERT_OK(store_->Commit({.puts = {SecretRow(2, 0, "s")}}));
  ASSERT_OK_AND_ASSIGN(const auto draft, shelf_->Begin(std::nullopt));
  umask(mask);
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(place_).permissions(), perms::owner_all);
  for (const auto& entry : std::filesystem::recursive_directory_iterator(place_)) {
    EXPECT_EQ(entry.status().permissions() & ~perms::owner_all, perms::none) << entry;
  }
}

TEST_P(OnlySqlite, ADeposedOwnerChangesNothing) {
  v1::BlobRef blob;
  blob.set_sha256(std::string(Sha256::kDigestBytes, 'd'));
  ASSERT_OK(shelf_->Begin(std::nullopt).value()->Install(blob));
  ASSERT_OK(store_->Commit({.puts = {SecretRow(2, 0, "kept")}}));
  ASSERT_OK_AND_ASSIGN(const auto draft, shelf_->Begin(std::nullopt));
  std::filesystem::remove(place_ + "/lock");
  std::filesystem::remove_all(OwnersPath(place_));
  ASSERT_OK_AND_ASSIGN(const auto successor, OpenStorage());
  ASSERT_OK_AND_ASSIGN(const auto store, successor->Acquire());
  ASSERT_OK_AND_ASSIGN(const auto shelf, successor->TakeBlobs());
  ASSERT_OK(store->Commit({.puts = {SecretRow(3, 0, "new")}}));

  EXPECT_THAT(store_->Commit({.puts = {SecretRow(4, 0, "late")}, .erases = {2}}),
              FailsWith(kAborted, "taken over"));
  EXPECT_LE(storage_->TenureLeft(), absl::ZeroDuration());
  shelf_->Erase(blob.sha256()).IgnoreError();
  EXPECT_FALSE(shelf_->SyncErasures().ok());
  blob.set_sha256(std::string(Sha256::kDigestBytes, 'e'));
  EXPECT_THAT(draft->Install(blob), FailsWith(kUnavailable, "taken over"));
  store_.reset();
  EXPECT_THAT(storage_->Acquire(), FailsWith(kAborted, "taken over"));

  EXPECT_THAT(storage_->TakeBlobs(), FailsWith(kAborted, "taken over"));
  EXPECT_OK(shelf->SyncErasures());
  EXPECT_THAT(shelf->List().value(), SizeIs(1));
  EXPECT_THAT(SecretsOf(*OpenSqliteSnapshot(place_, absl::OkStatus).value()),
              ElementsAre(Pair(2, "kept"), Pair(3, "new")));
}

TEST_P(OnlySqlite, ACommitThatWasUnderWayAtATakeoverFailsAndMissesTheSuccessor) {
  ASSERT_OK(store_->Commit({.puts = {MakeRow(2, 0, "kept")}}));
  store_.reset();
  storage_.reset();
  ASSERT_OK_AND_ASSIGN(const auto lease, FolderLease::Take(place_, kDefaultLease, false));
  bool freezes = false;
  const auto check = [&] {
    absl::Status status = lease->Confirm();
    if (std::exchange(freezes, false)) {
      std::filesystem::remove_all(OwnersPath(place_));
      EXPECT_OK(Reopen());
    }
    return status;
  };
  ASSERT_OK_AND_ASSIGN(auto deposed, OpenSqliteStore(place_, /*sync=*/true, check));
  freezes = true;
  EXPECT_THAT(deposed->Commit({.puts = {MakeRow(3, 0, "late")}, .erases = {2}}),
              FailsWith(kAborted, "taken over"));
  ASSERT_OK(store_->Commit({.puts = {MakeRow(4, 0, "new")}}));
  deposed.reset();
  ASSERT_OK(Reopen());
  EXPECT_THAT(Records().value(), ElementsAre(Pair(2, "kept"), Pair(4, "new")));
}

TEST_P(OnlySqlite, OneOfManyClaimsWinsWithoutTheLock) {
  store_.reset();
  storage_.reset();
  std::array<absl::StatusOr<std::unique_ptr<FolderLease>>, 8> leases;
  std::vector<std::jthread> claimants;
  claimants.reserve(leases.size());
  for (auto& lease : leases) {
    claimants.emplace_back([&] { lease = FolderLease::Take(place_, kShortestLease, true); });
  }
  claimants.clear();
  EXPECT_EQ(std::ranges::count_if(leases, [](const auto& lease) { return lease.ok(); }), 1);
}

TEST_P(OnlySqlite, RefusesANewerFormatAndOtherFiles) {
  Tamper(absl::StrCat("PRAGMA user_version = ", kFormatVersion + 1));
  EXPECT_THAT(Reopen(), FailsWith(kFailedPrecondition, "use a newer release"));
  Tamper("PRAGMA application_id = 7");
  EXPECT_THAT(Reopen(), FailsWith(kFailedPrecondition, "another program"));
  std::ofstream(DatabasePath(place_)) << std::string(4096, 'x');
  EXPECT_THAT(Reopen(), FailsWith(kDataLoss, "Restore a backup"));
}

TEST_P(OnlySqlite, ShrinksAfterErasures) {
  core::Transaction erase;
  for (core::RowId id = 1; id <= 32; ++id) {
    ASSERT_OK(store_->Commit({.puts = {MakeRow(id, 1, "", std::string(kMiB, 'x'))}}));
    erase.erases.push_back(id);
  }
  ASSERT_OK(store_->Commit(erase));
  EXPECT_GT(std::filesystem::file_size(DatabasePath(place_)), 24 * kMiB);
  while (store_->Shrink().value()) {
  }
  EXPECT_LT(std::filesystem::file_size(DatabasePath(place_)), 3 * kMiB);
}

TEST_P(OnlyPostgres, RefusesANewerFormat) {
  Tamper(absl::StrCat("UPDATE towline_lease SET format_version = ", kFormatVersion + 1));
  EXPECT_THAT(Reopen(), FailsWith(kFailedPrecondition, "use a newer release"));
}

TEST_P(OnlyPostgres, ASecretIsOnlyInItsOwnTableAndGoesWithItsRow) {
  ASSERT_OK(store_->Commit({.puts = {SecretRow(2, 0, "a"), SecretRow(3, 0, "b")}}));
  ASSERT_OK(store_->Commit({.erases = {2}}));
  Tamper("ALTER TABLE ROWS ADD CHECK (record = '')");
  Tamper("ALTER TABLE towline_secrets ADD CHECK (id = 3)");
}

TEST_P(OnlyPostgres, AStandbyGetsTheLeaseOnceItIsReleased) {
  ASSERT_OK_AND_ASSIGN(const auto standby, OpenStorage());
  EXPECT_THAT(standby->Acquire(), FailsWith(kUnavailable, "the active coordinator is the test"));
  EXPECT_LE(standby->TenureLeft(), absl::ZeroDuration());
  store_.reset();
  EXPECT_LE(storage_->TenureLeft(), absl::ZeroDuration());
  EXPECT_OK(standby->Acquire());
}

TEST_P(OnlyPostgres, ADeposedCoordinatorChangesNothing) {
  v1::BlobRef blob;
  blob.set_sha256(std::string(Sha256::kDigestBytes, 'd'));
  ASSERT_OK(shelf_->Begin(std::nullopt).value()->Install(blob));
  ASSERT_OK(store_->Commit({.puts = {MakeRow(2, 0, "kept")}}));
  // What a takeover does, but with its sessions left alive.
  Tamper("UPDATE towline_lease SET token = 7");

  EXPECT_THAT(store_->Commit({.puts = {MakeRow(3, 0, "late")}, .erases = {2}}),
              FailsWith(kAborted, "taken over"));
  EXPECT_THAT(Records().value(), ElementsAre(Pair(2, "kept")));
  shelf_->Erase(blob.sha256()).IgnoreError();
  EXPECT_FALSE(shelf_->SyncErasures().ok());
  blob.set_sha256(std::string(Sha256::kDigestBytes, 'e'));
  EXPECT_THAT(shelf_->Begin(std::nullopt).value()->Install(blob), FailsWith(kUnavailable, "lease"));
  EXPECT_THAT(shelf_->List().value(), SizeIs(1));
}

class AnyBlobs : public AnyStore {
 protected:
  // Another coordinator takes the store, while this one goes on.
  std::pair<std::unique_ptr<Storage>, std::unique_ptr<Store>> TakeOver() {
    if (is_postgres()) {
      Tamper("UPDATE towline_lease SET token = 7, expires = '-infinity'");
    } else {
      std::filesystem::remove(place_ + "/lock");
      std::filesystem::remove_all(OwnersPath(place_));
    }
    std::unique_ptr<Storage> successor = OpenStorage().value();
    std::unique_ptr<Store> store = successor->Acquire().value();
    return {std::move(successor), std::move(store)};
  }

  void SetUp() override {
    AnyStore::SetUp();
    blobs_.emplace(shelf_, traffic_);
    Sha256 hash;
    hash.Add("abcdef");
    blob_.set_sha256(hash.Finish());
    blob_.set_size_bytes(6);
  }

  absl::Status Write(uint64_t offset, const std::string& data, bool last,
                     const std::string& upload = "u") {
    v1::WriteBlobRequest request;
    request.set_upload_id(upload);
    request.set_offset(offset);
    request.set_data(data);
    if (last) *request.mutable_finish() = blob_;
    TOWLINE_RETURN_IF_ERROR(blobs_->Write(request, now_));
    return last ? blobs_->Finish(request) : absl::OkStatus();
  }

  absl::StatusOr<std::string> Read(uint64_t offset) {
    for (std::string rest;;) {
      TOWLINE_ASSIGN_OR_RETURN(const std::string piece,
                               blobs_->Read(blob_, offset + rest.size(), 3));
      if (piece.empty()) return rest;
      rest += piece;
    }
  }

  BlobTraffic traffic_;
  std::optional<BlobStore> blobs_;
  v1::BlobRef blob_;
  absl::Time now_;
};

TEST_P(AnyBlobs, EveryPieceCanBeRepeated) {
  for (int repeat = 0; repeat < 2; ++repeat) ASSERT_OK(Write(0, "ab", false));
  for (int repeat = 0; repeat < 2; ++repeat) ASSERT_OK(Write(2, "cd", false));
  EXPECT_THAT(Read(0), FailsWith(kNotFound, ""));
  for (int repeat = 0; repeat < 2; ++repeat) ASSERT_OK(Write(4, "ef", true));
  EXPECT_EQ(Read(1).value(), "bcdef");
  EXPECT_EQ(Read(6).value(), "");
  EXPECT_THAT(Read(7), FailsWith(kOutOfRange, ""));
  EXPECT_EQ(shelf_->List().value().at(0).sha256(), blob_.sha256());
  ASSERT_OK(shelf_->Erase(blob_.sha256()));
  EXPECT_THAT(shelf_->List().value(), IsEmpty());
}

TEST_P(AnyBlobs, RefusesGapsWrongContentAndOversize) {
  EXPECT_THAT(Write(2, "cd", false), FailsWith(kFailedPrecondition, "offset 0"));
  ASSERT_OK(Write(0, "ab", false));
  EXPECT_THAT(Write(4, "ef", true), FailsWith(kFailedPrecondition, "offset 0"));
  EXPECT_THAT(Write(0, "abcdeX", true), FailsWith(kDataLoss, "digest"));
  EXPECT_THAT(Write(kMaxBlobBytes, "a", false), FailsWith(kResourceExhausted, "limit"));
  EXPECT_THAT(shelf_->List().value(), IsEmpty());
}

TEST_P(AnyBlobs, IdleUploadsMakeWay) {
  for (size_t i = 0; i < kMaxUploads; ++i) ASSERT_OK(Write(0, "a", false, absl::StrCat(i)));
  EXPECT_THAT(Write(0, "a", false), FailsWith(kUnavailable, "256 open uploads"));
  now_ += BlobStore::kCrowdedUploadPatience;
  ASSERT_OK(Write(1, "b", false, "0"));
  EXPECT_OK(Write(0, "a", false));
  EXPECT_OK(Write(2, "cdef", true, "0"));
  EXPECT_THAT(Write(1, "b", false, "1"), FailsWith(kFailedPrecondition, "offset 0"));
}

TEST_P(AnyBlobs, ASecondWriteReplacesDamagedBytes) {
  ASSERT_OK_AND_ASSIGN(const auto damaged, shelf_->Begin(std::nullopt));
  ASSERT_OK(damaged->Append("abcdeX"));
  ASSERT_OK(damaged->Install(blob_));
  ASSERT_OK(Write(0, "abcdef", true));
  EXPECT_EQ(Read(0).value(), "abcdef");
  if (is_postgres()) Tamper("ALTER TABLE towline_blob_pieces ADD CHECK (data = 'abcdef')");
}

TEST_P(AnyBlobs, AWriteCallsOffAnErasureThatHasNotBegun) {
  ASSERT_OK(Write(0, "abcdef", true));
  blobs_->Doom(blob_.sha256());
  ASSERT_OK(Write(0, "abcdef", true));
  ASSERT_OK(blobs_->EraseIfDoomed(blob_.sha256()));
  EXPECT_EQ(Read(0).value(), "abcdef");

  blobs_->Doom(blob_.sha256());
  EXPECT_THAT(Write(0, "abcdeX", true), FailsWith(kDataLoss, "digest"));
  ASSERT_OK(blobs_->EraseIfDoomed(blob_.sha256()));
  EXPECT_THAT(Read(0), FailsWith(kNotFound, ""));
}

TEST_P(AnyBlobs, ADeposedCoordinatorChangesNothingInASharedFolder) {
  const places::Options options = {.location = ::testing::TempDir() + RandomId()};
  ASSERT_OK_AND_ASSIGN(const auto deposed, places::TakeShelf(*storage_, *store_, options));
  blobs_.emplace(deposed, traffic_);
  ASSERT_OK(Write(0, "abcdef", true));
  const auto [successor, store] = TakeOver();
  ASSERT_OK_AND_ASSIGN(const auto shelf, places::TakeShelf(*successor, *store, {}));

  deposed->Erase(blob_.sha256()).IgnoreError();
  EXPECT_OK(shelf->Confirm(blob_));
  EXPECT_FALSE(Write(0, "abcdef", true).ok());
  EXPECT_FALSE(places::TakeShelf(*storage_, *store_, options).ok());
  EXPECT_OK(shelf->SyncErasures());
}

TEST_P(AnyBlobs, ADeposedCoordinatorIsGivenNoObjectToDelete) {
  const std::string id = RandomId();
  const std::string key = RandomId();
  s3::Catalog deposed(shelf_, id);
  ASSERT_OK(deposed.Add(blob_, RandomId()));
  ASSERT_OK(deposed.Add(blob_, key));
  EXPECT_THAT(deposed.KeysInUse().value(), ElementsAre(key));
  const auto [successor, store] = TakeOver();
  const std::shared_ptr<BlobShelf> shelf = successor->TakeBlobs().value();

  EXPECT_FALSE(deposed.Remove(blob_.sha256()).ok());
  EXPECT_FALSE(deposed.KeysInUse().ok());
  EXPECT_FALSE(deposed.Add(blob_, RandomId()).ok());
  s3::Catalog catalog(shelf, id);
  ASSERT_OK(catalog.Load());
  EXPECT_THAT(catalog.Remove(blob_.sha256()).value(), ElementsAre(key));
  EXPECT_THAT(shelf->List().value(), IsEmpty());
}

class FileBlobs : public AnyBlobs {};

TEST_P(FileBlobs, AnErasureWaitsForAHoldAndIsDoneAfterwards) {
  ASSERT_OK(Write(0, "abcdef", true));
  ASSERT_OK_AND_ASSIGN(FileDescriptor hold, HoldBlobFiles(BlobsPath(place_)));
  blobs_->Doom(blob_.sha256());
  EXPECT_THAT(blobs_->EraseIfDoomed(blob_.sha256()), FailsWith(kUnavailable, "being copied"));
  blobs_->Sweep(now_);
  EXPECT_EQ(Read(0).value(), "abcdef");
  hold.Close();
  blobs_->Sweep(now_);
  EXPECT_THAT(Read(0), FailsWith(kNotFound, ""));
}

INSTANTIATE_TEST_SUITE_P(, FileBlobs, Values("sqlite"), NameOf);
INSTANTIATE_TEST_SUITE_P(, AnyStore, Values("sqlite", "postgres"), NameOf);
INSTANTIATE_TEST_SUITE_P(, AnyBlobs, Values("sqlite", "postgres"), NameOf);
INSTANTIATE_TEST_SUITE_P(, OnlySqlite, Values("sqlite"), NameOf);
INSTANTIATE_TEST_SUITE_P(, OnlyPostgres, Values("postgres"), NameOf);

}  // namespace
}  // namespace towline::testing
