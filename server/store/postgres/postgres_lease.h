#ifndef TOWLINE_SERVER_STORE_POSTGRES_POSTGRES_LEASE_H_
#define TOWLINE_SERVER_STORE_POSTGRES_POSTGRES_LEASE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "server/store/postgres/postgres_connection.h"

namespace towline::postgres {

// What the lease's row holds for the token $1. It is tied to one run of one server, since a replica
// that was promoted may lack the last commits. The coordinator must then read the store again, even
// if it has seen no connection break.
#define TOWLINE_TOKEN "($1 # (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint)"

// The first part of a WITH clause, for every statement that writes. `fence` has a row only while $1
// is the lease's token, and keeps it so until the statement has committed: a takeover changes the
// key and so waits for the lock, while a renewal does not. It also makes this one commit wait for
// the disk, where the session's setting would not.
#define TOWLINE_FENCE                                                    \
  "WITH fence AS ("                                                      \
  "  SELECT CASE current_setting('synchronous_commit')"                  \
  "    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END" \
  "  FROM towline_lease WHERE token = " TOWLINE_TOKEN " FOR KEY SHARE) "

// Decides which coordinator is active. Safety rests on the fence alone. The clocks only decide when
// one stops serving and another starts, so that workers are not given work by two.
class Lease {
 public:
  // `name` is for the messages of standbys.
  Lease(const std::string& url, std::string name, absl::Duration length);
  ~Lease() { Release(); }

  // A further session of this coordinator, which its successor will end.
  Connection NewConnection() const { return Connection(database_); }

  // Creates the tables if need be, takes the lease under a new token, upgrades the tables, and
  // keeps renewing the lease. UNAVAILABLE while another has it.
  absl::Status Acquire();

  // Lets a standby take over at once.
  void Release();

  // The database, for messages. Needs an Acquire.
  const std::string& description() const { return description_; }

  // These are thread-safe.
  Value token() const { return Value::Number(token_); }
  absl::Duration Left() const;

 private:
  absl::Status FindTables();
  void KeepRenewing();

  const std::string name_;
  const absl::Duration length_;

  // FindTables completes these, before any other connection is used.
  Database database_;
  std::string description_;

  // The renewing thread has it, while there is one.
  Connection connection_;
  std::unique_ptr<absl::Notification> released_;
  std::thread renewer_;

  std::atomic<int64_t> token_ = 0;
  std::atomic<int64_t> end_nanos_ = 0;  // Since the boot.
};

}  // namespace towline::postgres

#endif  // TOWLINE_SERVER_STORE_POSTGRES_POSTGRES_LEASE_H_
