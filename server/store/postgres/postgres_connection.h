#ifndef TOWLINE_SERVER_STORE_POSTGRES_POSTGRES_CONNECTION_H_
#define TOWLINE_SERVER_STORE_POSTGRES_POSTGRES_CONNECTION_H_

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

struct pg_conn;
struct pg_result;

namespace towline::postgres {

// Loads libpq, which is not linked: it would bring Kerberos and LDAP into every installation.
absl::Status LoadLibrary();

// A parameter of a statement, in PostgreSQL's binary form. It never becomes part of the SQL text.
class Value {
 public:
  static Value Number(int64_t number);          // bigint
  static Value Bytes(absl::string_view bytes);  // bytea
  static Value Text(absl::string_view text);

  // Arrays, to add elements to.
  static Value Numbers();
  static Value ListOfBytes();
  void Add(int64_t number);
  void Add(absl::string_view bytes);

 private:
  friend class Connection;

  Value(uint32_t type, std::string bytes) : type_(type), bytes_(std::move(bytes)) {}
  static Value Array(uint32_t type, uint32_t element_type);

  uint32_t type_;
  std::string bytes_;
  uint32_t elements_ = 0;
};

// The rows that a statement has returned. The readers need a row and a column that exist.
class Rows {
 public:
  int size() const;
  absl::string_view Bytes(int row, int column) const;

  // For a bigint. Any other column reads as 0.
  int64_t Number(int row, int column) const;

 private:
  friend class Connection;
  struct Deleter {
    void operator()(pg_result* result) const;
  };

  std::unique_ptr<pg_result, Deleter> result_;
};

struct Database {
  std::string url;
  std::string application;  // What pg_stat_activity shows.

  // Quoted, and with its dot. It is put before every name in a statement that begins "towline_".
  std::string schema;
};

// A connection to a server, or to a pooler that gives each statement another session. So nothing is
// kept in the session. It connects on first use, and again after an error or if it was closed while
// idle. Needs LoadLibrary. Not thread-safe.
class Connection {
 public:
  // `database` must outlive it.
  explicit Connection(const Database& database) : database_(database) {}

  // Runs one statement, as a transaction of its own. So no lock is held while this process thinks,
  // or is frozen. Gives up if the server is silent for `patience`. Every error is
  // FAILED_PRECONDITION, may have come after the commit, and shows no password.
  absl::StatusOr<Rows> Run(const char* sql, std::initializer_list<const Value*> values = {},
                           absl::Duration patience = absl::Minutes(1));

  bool connected() const { return connection_ != nullptr; }

  // For messages: the database and its host. Needs a connection.
  std::string Describe() const;

  // The settings that the URL or $PGOPTIONS has asked for. Needs a connection.
  absl::string_view options() const;

 private:
  struct Deleter {
    void operator()(pg_conn* connection) const;
  };

  absl::Status Connect();
  bool HasHungUp() const;

  // ABORTED if the server says that the statement had no effect, and may be sent again.
  absl::StatusOr<Rows> Exchange(const std::string& sql, std::initializer_list<const Value*> values,
                                absl::Duration patience);
  absl::Status Await(bool writable, absl::Duration patience);
  absl::Status LastError() const;

  const Database& database_;
  std::unique_ptr<pg_conn, Deleter> connection_;
};

}  // namespace towline::postgres

#endif  // TOWLINE_SERVER_STORE_POSTGRES_POSTGRES_CONNECTION_H_
