#include "server/store/postgres/postgres_connection.h"

#include <dlfcn.h>
#include <endian.h>
#include <poll.h>

#if __has_include(<libpq-fe.h>)
#include <libpq-fe.h>
#else
#include <postgresql/libpq-fe.h>
#endif

#include <array>
#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace towline::postgres {
namespace {

constexpr char kLibrary[] = "libpq.so.5";

// The ids of types, which are fixed.
constexpr uint32_t kBytea = 17;
constexpr uint32_t kBigint = 20;
constexpr uint32_t kText = 25;
constexpr uint32_t kByteaArray = 1001;
constexpr uint32_t kBigintArray = 1016;

// Where an array's header has its length.
constexpr size_t kArrayLengthOffset = 12;

// After these errors it is certain that a statement had no effect.
constexpr absl::string_view kSerializationFailure = "40001";
constexpr absl::string_view kIdleSessionTimeout = "57P05";
constexpr int kMostAttempts = 10;

// clang-format off
#define TOWLINE_LIBPQ(X) \
  X(PQclear) X(PQconnectdbParams) X(PQconninfoFree) X(PQconninfoParse) X(PQconsumeInput) X(PQdb) \
  X(PQerrorMessage) X(PQfinish) X(PQflush) X(PQgetResult) X(PQgetlength) X(PQgetvalue) X(PQhost) \
  X(PQisBusy) X(PQntuples) X(PQoptions) X(PQresultErrorField) X(PQresultErrorMessage) \
  X(PQresultStatus) X(PQsendQueryParams) X(PQsetNoticeProcessor) X(PQsetnonblocking) X(PQsocket) \
  X(PQstatus)
// clang-format on

struct Library {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TOWLINE_DECLARE(name) decltype(&::name) name = nullptr;
  TOWLINE_LIBPQ(TOWLINE_DECLARE)
#undef TOWLINE_DECLARE
};

absl::StatusOr<Library> Load() {
  const auto missing = [] {
    return absl::FailedPreconditionError(
        // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps it for each thread.
        absl::StrCat("a PostgreSQL store needs libpq (Debian: libpq5): ", dlerror()));
  };
  void* handle = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) return missing();
  Library library;
#define TOWLINE_LOAD(name)                                                  \
  library.name = reinterpret_cast<decltype(&::name)>(dlsym(handle, #name)); \
  if (library.name == nullptr) return missing();
  TOWLINE_LIBPQ(TOWLINE_LOAD)
#undef TOWLINE_LOAD
  return library;
}

const absl::StatusOr<Library>& Loaded() {
  static const auto* const kLoaded = new absl::StatusOr<Library>(Load());
  return *kLoaded;
}

const Library& Pq() { return *Loaded(); }

template <typename Number>
absl::string_view BytesOf(const Number& number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

absl::Status Failure(absl::string_view message) {
  const std::vector<absl::string_view> words =
      absl::StrSplit(message, absl::ByAnyChar(" \t\n"), absl::SkipEmpty());
  return absl::FailedPreconditionError(absl::StrCat("PostgreSQL: ", absl::StrJoin(words, " ")));
}

// An "@" or "/" in a password makes libpq take its rest for the host, the port or the database.
bool IsWellFormed(const std::string& url) {
  const std::unique_ptr<PQconninfoOption, void (*)(PQconninfoOption*)> parsed(
      Pq().PQconninfoParse(url.c_str(), nullptr), Pq().PQconninfoFree);
  if (parsed == nullptr) return false;
  for (const PQconninfoOption* option = parsed.get(); option->keyword != nullptr; ++option) {
    const absl::string_view key = option->keyword;
    const absl::string_view value = absl::NullSafeStringView(option->val);
    if ((key == "port" && value.find_first_not_of("0123456789,") != absl::string_view::npos) ||
        ((key == "host" || key == "dbname") && value.find('@', 1) != absl::string_view::npos)) {
      return false;
    }
  }
  return true;
}

}  // namespace

absl::Status LoadLibrary() { return Loaded().status(); }

Value Value::Number(int64_t number) { return {kBigint, std::string(BytesOf(htobe64(number)))}; }
Value Value::Bytes(absl::string_view bytes) { return {kBytea, std::string(bytes)}; }
Value Value::Text(absl::string_view text) { return {kText, std::string(text)}; }
Value Value::Numbers() { return Array(kBigintArray, kBigint); }
Value Value::ListOfBytes() { return Array(kByteaArray, kBytea); }

Value Value::Array(uint32_t type, uint32_t element_type) {
  // One dimension, no nulls, the elements' type, the length, and the first subscript.
  const std::array<uint32_t, 5> header = {htobe32(1), 0, htobe32(element_type), 0, htobe32(1)};
  return {type, std::string(BytesOf(header))};
}

void Value::Add(int64_t number) { Add(BytesOf(htobe64(number))); }

void Value::Add(absl::string_view bytes) {
  absl::StrAppend(&bytes_, BytesOf(htobe32(bytes.size())), bytes);
  const uint32_t length = htobe32(++elements_);
  std::memcpy(&bytes_[kArrayLengthOffset], &length, sizeof(length));
}

void Rows::Deleter::operator()(pg_result* result) const { Pq().PQclear(result); }

int Rows::size() const { return Pq().PQntuples(result_.get()); }

absl::string_view Rows::Bytes(int row, int column) const {
  return {Pq().PQgetvalue(result_.get(), row, column),
          static_cast<size_t>(Pq().PQgetlength(result_.get(), row, column))};
}

int64_t Rows::Number(int row, int column) const {
  const absl::string_view bytes = Bytes(row, column);
  uint64_t number = 0;
  if (bytes.size() == sizeof(number)) std::memcpy(&number, bytes.data(), sizeof(number));
  return static_cast<int64_t>(be64toh(number));
}

void Connection::Deleter::operator()(pg_conn* connection) const { Pq().PQfinish(connection); }

absl::Status Connection::Connect() {
  // libpq's own complaint would quote the URL, password and all.
  if (!IsWellFormed(database_.url)) {
    return Failure(
        "the URL is malformed. It should be postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with "
        "other characters than letters and digits in the password percent-encoded");
  }

  // The URL overrides what comes before it. Keepalives stop a firewall from forgetting the
  // connection while it is idle.
  const std::array<const char*, 7> keys = {"connect_timeout",
                                           "tcp_user_timeout",
                                           "keepalives_idle",
                                           "target_session_attrs",
                                           "dbname",
                                           "application_name",
                                           nullptr};
  const std::array<const char*, 7> values = {
      "3",    "10000", "30", "read-write", database_.url.c_str(), database_.application.c_str(),
      nullptr};
  connection_.reset(Pq().PQconnectdbParams(keys.data(), values.data(), /*expand_dbname=*/1));
  if (Pq().PQstatus(connection_.get()) != CONNECTION_OK ||
      Pq().PQsetnonblocking(connection_.get(), 1) != 0) {
    return LastError();
  }
  Pq().PQsetNoticeProcessor(
      connection_.get(), [](void* /*unused*/, const char* /*notice*/) {}, nullptr);
  return absl::OkStatus();
}

// Between statements a server has little to say but that it is closing the connection.
bool Connection::HasHungUp() const {
  pollfd socket{.fd = Pq().PQsocket(connection_.get()), .events = POLLIN};
  return poll(&socket, 1, /*timeout=*/0) > 0;
}

absl::StatusOr<Rows> Connection::Run(const char* sql, std::initializer_list<const Value*> values,
                                     absl::Duration patience) {
  const std::string qualified =
      absl::StrReplaceAll(sql, {{"towline_", database_.schema + "towline_"}});
  for (int attempt = 1;; ++attempt) {
    const absl::Status status = connected() && !HasHungUp() ? absl::OkStatus() : Connect();
    absl::StatusOr<Rows> rows = status.ok() ? Exchange(qualified, values, patience) : status;
    if (rows.ok()) return rows;
    connection_.reset();
    if (!absl::IsAborted(rows.status()) || attempt == kMostAttempts) {
      return absl::FailedPreconditionError(rows.status().message());
    }
  }
}

absl::StatusOr<Rows> Connection::Exchange(const std::string& sql,
                                          std::initializer_list<const Value*> values,
                                          absl::Duration patience) {
  constexpr int kBinary = 1;
  std::vector<Oid> types;
  std::vector<const char*> data;
  std::vector<int> sizes;
  for (const Value* value : values) {
    types.push_back(value->type_);
    data.push_back(value->bytes_.data());
    sizes.push_back(static_cast<int>(value->bytes_.size()));
  }
  const std::vector<int> formats(values.size(), kBinary);
  pg_conn* connection = connection_.get();
  if (Pq().PQsendQueryParams(connection, sql.c_str(), static_cast<int>(values.size()), types.data(),
                             data.data(), sizes.data(), formats.data(), kBinary) == 0) {
    return LastError();
  }
  for (int unsent = 0; (unsent = Pq().PQflush(connection)) != 0;) {
    TOWLINE_RETURN_IF_ERROR(unsent < 0 ? LastError() : Await(/*writable=*/true, patience));
  }
  // The statement has committed only when there is no further result.
  for (Rows rows;;) {
    while (Pq().PQisBusy(connection) != 0) {
      TOWLINE_RETURN_IF_ERROR(Await(/*writable=*/false, patience));
    }
    pg_result* result = Pq().PQgetResult(connection);
    if (result == nullptr) return rows;
    rows.result_.reset(result);
    const ExecStatusType status = Pq().PQresultStatus(result);
    if (status == PGRES_COMMAND_OK || status == PGRES_TUPLES_OK) continue;
    const absl::Status failure = Failure(Pq().PQresultErrorMessage(result));
    const absl::string_view code =
        absl::NullSafeStringView(Pq().PQresultErrorField(result, PG_DIAG_SQLSTATE));
    const bool had_no_effect = code == kSerializationFailure || code == kIdleSessionTimeout;
    return had_no_effect ? absl::AbortedError(failure.message()) : failure;
  }
}

absl::Status Connection::Await(bool writable, absl::Duration patience) {
  pollfd socket{.fd = Pq().PQsocket(connection_.get()),
                .events = static_cast<int16_t>(writable ? POLLIN | POLLOUT : POLLIN)};
  const int ready = poll(&socket, 1, static_cast<int>(absl::ToInt64Milliseconds(patience)));
  if (ready == 0) return Failure(absl::StrCat("no answer for ", absl::FormatDuration(patience)));
  return Pq().PQconsumeInput(connection_.get()) == 0 ? LastError() : absl::OkStatus();
}

absl::Status Connection::LastError() const {
  return Failure(Pq().PQerrorMessage(connection_.get()));
}

absl::string_view Connection::options() const {
  return absl::NullSafeStringView(Pq().PQoptions(connection_.get()));
}

std::string Connection::Describe() const {
  return absl::StrCat("the PostgreSQL database `", Pq().PQdb(connection_.get()), "` at ",
                      Pq().PQhost(connection_.get()));
}

}  // namespace towline::postgres
