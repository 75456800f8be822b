#include "server/store/postgres/postgres_blobs.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/random/random.h"
#include "absl/synchronization/mutex.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::postgres {
namespace {

constexpr char kAppend[] =
    TOWLINE_FENCE "INSERT INTO towline_blob_pieces SELECT $2, $3, $4 FROM fence RETURNING start";

// Under the draft's own token, so that none is installed which a later start has discarded.
constexpr char kInstall[] = TOWLINE_FENCE R"(,
    added AS (INSERT INTO towline_blobs SELECT $3, $4, $2 FROM fence ON CONFLICT DO NOTHING)
    SELECT FROM fence)";

constexpr char kDiscard[] = R"(
    DELETE FROM towline_blob_pieces
    WHERE draft = $1 AND NOT EXISTS (SELECT FROM towline_blobs WHERE draft = $1))";

constexpr char kDiscardAll[] = TOWLINE_FENCE R"(
    DELETE FROM towline_blob_pieces AS piece USING fence
    WHERE NOT EXISTS (SELECT FROM towline_blobs WHERE draft = piece.draft))";

constexpr char kErase[] = TOWLINE_FENCE R"(,
    gone AS (DELETE FROM towline_blobs USING fence WHERE sha256 = $2 RETURNING draft)
    DELETE FROM towline_blob_pieces WHERE draft IN (SELECT draft FROM gone))";

// One row for a blob that exists, with the rest of the piece that has the offset $3.
constexpr char kRead[] = R"(
    SELECT (SELECT substr(data, ($3 - start)::int + 1, $4::int) FROM towline_blob_pieces
            WHERE draft = blob.draft AND start <= $3 ORDER BY start DESC LIMIT 1)
    FROM towline_blobs AS blob WHERE sha256 = $1 AND size = $2)";

absl::StatusOr<Rows> Run(Connection& connection, const char* sql,
                         std::initializer_list<const Value*> values = {}) {
  absl::StatusOr<Rows> rows = connection.Run(sql, values);
  if (!rows.ok()) return absl::UnavailableError(rows.status().message());
  return rows;
}

class PostgresDraft final : public BlobShelf::Draft {
 public:
  PostgresDraft(Connection& connection, const Lease& lease)
      : connection_(connection),
        token_(lease.token()),
        id_(Value::Number(absl::Uniform<int64_t>(absl::BitGen(), 0, INT64_MAX))) {}

  // After an error the connection is gone, and an Install may still be under way on the old one.
  // The pieces are then left to the next start.
  ~PostgresDraft() override {
    if (!in_doubt_ && connection_.connected()) connection_.Run(kDiscard, {&id_}).IgnoreError();
  }

  absl::Status Append(absl::string_view data) override {
    const Value start = Value::Number(static_cast<int64_t>(size_bytes_));
    const Value bytes = Value::Bytes(data);
    size_bytes_ += data.size();
    return data.empty() ? absl::OkStatus() : Write(kAppend, start, bytes);
  }

  absl::Status Install(const v1::BlobRef& blob) override {
    return Write(kInstall, Value::Bytes(blob.sha256()),
                 Value::Number(static_cast<int64_t>(blob.size_bytes())));
  }

 private:
  absl::Status Write(const char* sql, const Value& third, const Value& fourth) {
    const absl::StatusOr<Rows> rows = Run(connection_, sql, {&token_, &id_, &third, &fourth});
    in_doubt_ = !rows.ok();
    TOWLINE_RETURN_IF_ERROR(rows.status());
    return rows->size() > 0
               ? absl::OkStatus()
               : absl::UnavailableError("the coordinator has lost its lease meanwhile");
  }

  Connection& connection_;
  const Value token_;
  const Value id_;
  uint64_t size_bytes_ = 0;
  bool in_doubt_ = false;
};

class PostgresShelf final : public BlobShelf {
 public:
  explicit PostgresShelf(const Lease& lease)
      : lease_(lease), writer_(lease.NewConnection()), reader_(lease.NewConnection()) {}

  absl::StatusOr<std::vector<v1::BlobRef>> List() override {
    // A connection of its own, since the reader's may have gone silent in an outage.
    Connection connection = lease_.NewConnection();
    TOWLINE_ASSIGN_OR_RETURN(const Rows rows,
                             connection.Run("SELECT sha256, size FROM towline_blobs"));
    std::vector<v1::BlobRef> blobs(rows.size());
    for (int i = 0; i < rows.size(); ++i) {
      blobs[i].set_sha256(std::string(rows.Bytes(i, 0)));
      blobs[i].set_size_bytes(rows.Number(i, 1));
    }
    return blobs;
  }

  absl::StatusOr<std::string> Read(const v1::BlobRef& blob, uint64_t offset) override {
    const Value digest = Value::Bytes(blob.sha256());
    const Value size = Value::Number(static_cast<int64_t>(blob.size_bytes()));
    const Value start = Value::Number(static_cast<int64_t>(std::min(offset, kMaxBlobBytes)));
    const Value most = Value::Number(kBlobPieceBytes);
    const absl::MutexLock lock(&mutex_);
    TOWLINE_ASSIGN_OR_RETURN(const Rows rows, Run(reader_, kRead, {&digest, &size, &start, &most}));
    if (rows.size() == 0) return absl::NotFoundError("there is no such blob");
    if (rows.Bytes(0, 0).empty() && offset < blob.size_bytes()) {
      return absl::DataLossError("a piece of the blob is missing from the store");
    }
    return std::string(rows.Bytes(0, 0));
  }

  absl::Status Confirm(const v1::BlobRef& blob) override {
    return Read(blob, blob.size_bytes()).status();
  }

  absl::StatusOr<std::unique_ptr<Draft>> Begin() override {
    return std::make_unique<PostgresDraft>(writer_, lease_);
  }

  void Erase(const std::string& digest) override {
    const Value token = lease_.token();
    const Value sha256 = Value::Bytes(digest);
    writer_.Run(kErase, {&token, &sha256}).IgnoreError();
  }

 private:
  const Lease& lease_;
  Connection writer_;
  absl::Mutex mutex_;
  Connection reader_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<BlobShelf> NewBlobShelf(const Lease& lease) {
  return std::make_unique<PostgresShelf>(lease);
}

absl::Status DiscardDrafts(Connection& connection, const Lease& lease) {
  const Value token = lease.token();
  return connection.Run(kDiscardAll, {&token}).status();
}

}  // namespace towline::postgres
