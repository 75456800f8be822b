#include <glog/logging.h>
#include <sqlite3.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/limits.h"
#include "common/text.h"
#include "server/store/blob_store.h"
#include "server/store/data_folder.h"
#include "server/store/postgres_connection.h"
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
    return is_postgres() ? OpenPostgresStorage(place_, "the test")
                         : OpenFolderStorage(place_, /*sync=*/true);
  }

  absl::Status Reopen() {
    store_.reset();
    storage_.reset();
    TOWLINE_ASSIGN_OR_RETURN(storage_, OpenStorage());
    TOWLINE_ASSIGN_OR_RETURN(store_, storage_->Acquire());
    return absl::OkStatus();
  }

  // Changes the database behind the store's back. ROWS stands for the table.
  void Tamper(std::string sql) const {
    absl::StrReplaceAll({{"ROWS", is_postgres() ? "towline_rows" : "rows"}}, &sql);
    if (is_postgres()) {
      EXPECT_OK(postgres::Connection(place_, "tamperer").Run(sql.c_str()));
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

  std::string place_ = ::testing::TempDir() + RandomId();
  std::unique_ptr<Storage> storage_;
  std::unique_ptr<Store> store_;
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
  ASSERT_OK(storage_->blobs().Begin().value()->Install(blob));
  ASSERT_OK(store_->Commit({.puts = {MakeRow(2, 0, "kept")}}));
  // What a takeover does, but with its sessions left alive.
  Tamper("UPDATE towline_lease SET token = 7");

  EXPECT_THAT(store_->Commit({.puts = {MakeRow(3, 0, "late")}, .erases = {2}}),
              FailsWith(kAborted, "taken over"));
  EXPECT_THAT(Records().value(), ElementsAre(Pair(2, "kept")));
  storage_->blobs().Erase(blob.sha256());
  blob.set_sha256(std::string(Sha256::kDigestBytes, 'e'));
  EXPECT_THAT(storage_->blobs().Begin().value()->Install(blob), FailsWith(kUnavailable, "lease"));
  EXPECT_THAT(storage_->blobs().List().value(), SizeIs(1));
}

class AnyBlobs : public AnyStore {
 protected:
  void SetUp() override {
    AnyStore::SetUp();
    blobs_.emplace(storage_->blobs());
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
    return blobs_->Write(request, now_);
  }

  absl::StatusOr<std::string> Read(uint64_t offset) {
    v1::ReadBlobRequest request;
    *request.mutable_blob() = blob_;
    for (std::string rest;;) {
      request.set_offset(offset + rest.size());
      TOWLINE_ASSIGN_OR_RETURN(const std::string piece, blobs_->Read(request));
      if (piece.empty()) return rest;
      rest += piece;
    }
  }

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
  EXPECT_EQ(storage_->blobs().List().value().at(0).sha256(), blob_.sha256());
  storage_->blobs().Erase(blob_.sha256());
  EXPECT_THAT(storage_->blobs().List().value(), IsEmpty());
}

TEST_P(AnyBlobs, RefusesGapsWrongContentAndOversize) {
  EXPECT_THAT(Write(2, "cd", false), FailsWith(kFailedPrecondition, "offset 0"));
  ASSERT_OK(Write(0, "ab", false));
  EXPECT_THAT(Write(4, "ef", true), FailsWith(kFailedPrecondition, "offset 0"));
  EXPECT_THAT(Write(0, "abcdeX", true), FailsWith(kDataLoss, "digest"));
  EXPECT_THAT(Write(kMaxBlobBytes, "a", false), FailsWith(kResourceExhausted, "limit"));
  EXPECT_THAT(storage_->blobs().List().value(), IsEmpty());
}

TEST_P(AnyBlobs, IdleUploadsMakeWay) {
  for (size_t i = 0; i < kMaxUploads; ++i) ASSERT_OK(Write(0, "a", false, absl::StrCat(i)));
  EXPECT_THAT(Write(0, "a", false), FailsWith(kResourceExhausted, "256 open uploads"));
  now_ += BlobStore::kUploadPatience;
  EXPECT_OK(Write(0, "a", false));
}

INSTANTIATE_TEST_SUITE_P(, AnyStore, Values("sqlite", "postgres"), NameOf);
INSTANTIATE_TEST_SUITE_P(, AnyBlobs, Values("sqlite", "postgres"), NameOf);
INSTANTIATE_TEST_SUITE_P(, OnlySqlite, Values("sqlite"), NameOf);
INSTANTIATE_TEST_SUITE_P(, OnlyPostgres, Values("postgres"), NameOf);

}  // namespace
}  // namespace towline::testing
