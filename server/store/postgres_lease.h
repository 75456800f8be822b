#ifndef TOWLINE_SERVER_STORE_POSTGRES_LEASE_H_
#define TOWLINE_SERVER_STORE_POSTGRES_LEASE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "server/store/postgres_connection.h"

namespace towline::postgres {

// The first part of a WITH clause, for every statement that writes. `fence` has a row only while $1
// is the lease's token, and keeps it so until the statement has committed: a takeover changes the
// key and so waits for the lock, while a renewal does not.
#define TOWLINE_FENCE "WITH fence AS (SELECT FROM towline_lease WHERE token = $1 FOR KEY SHARE) "

// Decides which coordinator is active. Safety rests on the fence alone. The clocks only decide when
// one stops serving and another starts, so that workers are not given work by two.
class Lease {
 public:
  static constexpr absl::Duration kLength = absl::Seconds(4);

  // `name` is for the messages of standbys.
  Lease(const std::string& url, std::string name);
  ~Lease() { Release(); }

  // A further session of this coordinator, which its successor will end.
  Connection NewConnection() const { return {url_, application_}; }

  // Creates the tables if need be, takes the lease under a new token, and keeps renewing it.
  // UNAVAILABLE while another has it.
  absl::Status Acquire();

  // Lets a standby take over at once.
  void Release();

  // The database, for messages. Needs an Acquire.
  const std::string& database() const { return database_; }

  // These are thread-safe.
  Value token() const { return Value::Number(token_); }
  absl::Duration Left() const;

 private:
  void KeepRenewing();

  const std::string url_;
  const std::string name_;
  const std::string application_;
  std::string database_;

  // The renewing thread has it, while there is one.
  Connection connection_;
  std::unique_ptr<absl::Notification> released_;
  std::thread renewer_;

  std::atomic<int64_t> token_ = 0;
  std::atomic<int64_t> end_nanos_ = 0;  // Since the boot.
};

}  // namespace towline::postgres

#endif  // TOWLINE_SERVER_STORE_POSTGRES_LEASE_H_
