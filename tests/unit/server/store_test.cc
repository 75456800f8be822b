#include <sqlite3.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/text.h"
#include "server/store/blob_store.h"
#include "server/store/sqlite_store.h"
#include "tests/support/status_matchers.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

core::Row MakeRow(core::RowId id, uint64_t owner, std::string record, std::string page = "") {
  return {id, owner, std::move(record), std::make_shared<std::string>(std::move(page))};
}

class SqliteStore : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(Reopen()); }

  absl::Status Reopen() {
    store_.reset();
    TOWLINE_ASSIGN_OR_RETURN(store_, OpenSqliteStore(path_, /*sync=*/true));
    return absl::OkStatus();
  }

  // Changes the file behind the store's back.
  void Tamper(const std::string& sql) {
    sqlite3* database = nullptr;
    sqlite3_open(path_.c_str(), &database);
    EXPECT_EQ(sqlite3_exec(database, sql.c_str(), nullptr, nullptr, nullptr), SQLITE_OK) << sql;
    sqlite3_close(database);
  }

  absl::StatusOr<std::map<core::RowId, std::string>> Records() {
    std::map<core::RowId, std::string> records;
    TOWLINE_RETURN_IF_ERROR(store_->Scan([&records](const core::Row& row) {
      records[row.id] = row.record;
      return absl::OkStatus();
    }));
    return records;
  }

  const std::string path_ = ::testing::TempDir() + RandomId();
  std::unique_ptr<Store> store_;
};

TEST_F(SqliteStore, KeepsPutsThenErasesAcrossAReopening) {
  const std::string binary("a\0\xFF", 3);
  ASSERT_OK(store_->Commit({.puts = {MakeRow(2, 0, "old"), MakeRow(3, 2, binary, binary)}}));
  ASSERT_OK(store_->Commit({.puts = {{.id = 2}, MakeRow(4, 2, "brief")}, .erases = {4, 99}}));
  ASSERT_OK(Reopen());
  EXPECT_THAT(Records().value(), ElementsAre(Pair(2, ""), Pair(3, binary)));
  EXPECT_EQ(store_->ReadPage(3).value(), binary);
  EXPECT_THAT(store_->ReadPage(4), FailsWith(kNotFound, ""));
}

TEST_F(SqliteStore, AFailedCommitLeavesNoneOfItsRows) {
  Tamper(
      "CREATE TRIGGER fault BEFORE INSERT ON rows WHEN new.id = 3 BEGIN SELECT RAISE(FAIL, 'no "
      "room'); END");
  EXPECT_THAT(store_->Commit({.puts = {MakeRow(2, 0, "a"), MakeRow(3, 0, "b")}}),
              FailsWith(kFailedPrecondition, "no room"));
  ASSERT_OK(Reopen());
  EXPECT_THAT(Records().value(), IsEmpty());
}

TEST_F(SqliteStore, NoticesAChangeToAnyColumn) {
  for (const char* change : {"record = 'y'", "owner = 8", "id = 9", "record_checksum = 1"}) {
    ASSERT_OK(store_->Commit({.puts = {MakeRow(3, 2, "x")}, .erases = {9}}));
    Tamper(absl::StrCat("UPDATE rows SET ", change));
    EXPECT_THAT(Records(), FailsWith(kDataLoss, "--drop-damaged")) << change;
  }
  ASSERT_OK(store_->Commit({.puts = {MakeRow(3, 2, "x", "page")}}));
  Tamper("UPDATE rows SET page = 'Page'");
  EXPECT_THAT(store_->ReadPage(3), FailsWith(kDataLoss, "checksum"));
}

TEST_F(SqliteStore, DropsOnlyTheOwnersOfDamagedRows) {
  ASSERT_OK(store_->Commit({.puts = {MakeRow(1, 0, "a"), MakeRow(2, 0, "b"), MakeRow(3, 3, "c"),
                                     MakeRow(4, 3, "d"), MakeRow(5, 5, "e")}}));
  Tamper("UPDATE rows SET record = '?' WHERE id IN (2, 4)");
  EXPECT_EQ(store_->DropDamaged().value(), 2);
  EXPECT_THAT(Records().value(), ElementsAre(Pair(1, "a"), Pair(5, "e")));
}

TEST_F(SqliteStore, RefusesANewerFormatAndOtherFiles) {
  Tamper(absl::StrCat("PRAGMA user_version = ", kFormatVersion + 1));
  EXPECT_THAT(Reopen(), FailsWith(kFailedPrecondition, "use a newer release"));
  Tamper("PRAGMA application_id = 7");
  EXPECT_THAT(Reopen(), FailsWith(kFailedPrecondition, "another program"));
  std::ofstream(path_) << std::string(4096, 'x');
  EXPECT_THAT(Reopen(), FailsWith(kDataLoss, "Restore a backup"));
}

TEST_F(SqliteStore, ShrinksAfterErasures) {
  core::Transaction erase;
  for (core::RowId id = 1; id <= 32; ++id) {
    ASSERT_OK(store_->Commit({.puts = {MakeRow(id, 1, "", std::string(kMiB, 'x'))}}));
    erase.erases.push_back(id);
  }
  ASSERT_OK(store_->Commit(erase));
  EXPECT_GT(std::filesystem::file_size(path_), 24 * kMiB);
  while (store_->Shrink().value()) {
  }
  EXPECT_LT(std::filesystem::file_size(path_), 3 * kMiB);
}

class BlobFiles : public ::testing::Test {
 protected:
  BlobFiles() {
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
    request.set_offset(offset);
    return blobs_->Read(request);
  }

  std::unique_ptr<BlobStore> blobs_ =
      BlobStore::Open(::testing::TempDir() + RandomId(), true).value();
  v1::BlobRef blob_;
  absl::Time now_;
};

TEST_F(BlobFiles, EveryPieceCanBeRepeated) {
  for (int repeat = 0; repeat < 2; ++repeat) ASSERT_OK(Write(0, "ab", false));
  for (int repeat = 0; repeat < 2; ++repeat) ASSERT_OK(Write(2, "cd", false));
  EXPECT_THAT(Read(0), FailsWith(kNotFound, ""));
  for (int repeat = 0; repeat < 2; ++repeat) ASSERT_OK(Write(4, "ef", true));
  EXPECT_EQ(Read(1).value(), "bcdef");
  EXPECT_EQ(Read(6).value(), "");
  EXPECT_THAT(Read(7), FailsWith(kOutOfRange, ""));
  EXPECT_EQ(blobs_->List().value().at(0).sha256(), blob_.sha256());
  blobs_->Erase(blob_.sha256());
  EXPECT_THAT(blobs_->List().value(), IsEmpty());
}

TEST_F(BlobFiles, RefusesGapsWrongContentAndOversize) {
  EXPECT_THAT(Write(2, "cd", false), FailsWith(kFailedPrecondition, "offset 0"));
  ASSERT_OK(Write(0, "ab", false));
  EXPECT_THAT(Write(4, "ef", true), FailsWith(kFailedPrecondition, "offset 0"));
  EXPECT_THAT(Write(0, "abcdeX", true), FailsWith(kDataLoss, "digest"));
  EXPECT_THAT(Write(kMaxBlobBytes, "a", false), FailsWith(kResourceExhausted, "limit"));
  EXPECT_THAT(blobs_->List().value(), IsEmpty());
}

TEST_F(BlobFiles, IdleUploadsMakeWay) {
  for (size_t i = 0; i < kMaxUploads; ++i) ASSERT_OK(Write(0, "a", false, absl::StrCat(i)));
  EXPECT_THAT(Write(0, "a", false), FailsWith(kResourceExhausted, "256 open uploads"));
  now_ += BlobStore::kUploadPatience;
  EXPECT_OK(Write(0, "a", false));
}

}  // namespace
}  // namespace towline::testing
