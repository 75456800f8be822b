// Gathers events into Publish calls.

#ifndef TOWLINE_CLIENT_INTERNAL_OUTLET_H_
#define TOWLINE_CLIENT_INTERNAL_OUTLET_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/codec.h"
#include "client/events.h"
#include "client/internal/session.h"

namespace towline::client_internal {

// How the events of one Publisher have fared. The session's lock guards it.
struct Account {
  std::set<uint64_t> unanswered;  // The call ids of its batches.

  // The first error since each was last told.
  absl::Status for_publish;
  absl::Status for_flush;
};

// All events of one client. They share one line of sequences, so the coordinator has one publisher
// to remember however many accounts there are. Methods take the session's lock themselves.
class Outlet {
 public:
  // `backend` owns the outlet.
  explicit Outlet(Backend& backend);

  const std::string& id() const { return id_; }

  // That of Client::Publish.
  const std::shared_ptr<Account>& own_account() const { return own_account_; }

  // See Publisher, and Client::ConfigureTopic.
  absl::Status Publish(const std::shared_ptr<Account>& account, absl::string_view topic,
                       Input& event, const PublishOptions& options);
  absl::Status Flush(Account& account, absl::Time deadline);
  absl::Status Configure(absl::string_view topic, const TopicOptions& options, absl::Time deadline);

  // Refuses later events, waits for all earlier ones, and returns the error of its own account.
  absl::Status Close(absl::Time deadline);

 private:
  class Batch;

  Backend& backend_;
  const std::string id_;
  const std::shared_ptr<Account> own_account_;

  bool closing_ = false;
  uint64_t next_sequence_ = 1;
  size_t unaccepted_bytes_ = 0;
  absl::CondVar batch_answered_;

  // Until it is answered. Only this batch takes more events, which keeps the order across topics.
  Batch* newest_ = nullptr;
};

}  // namespace towline::client_internal

#endif  // TOWLINE_CLIENT_INTERNAL_OUTLET_H_
