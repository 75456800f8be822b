#ifndef TOWLINE_CLIENT_INTERNAL_BACKEND_H_
#define TOWLINE_CLIENT_INTERNAL_BACKEND_H_

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/blobs.h"
#include "client/internal/outlet.h"
#include "client/internal/session.h"
#include "client/options.h"
#include "common/net/channel.h"

namespace towline::client_internal {

// What a client shares with its futures and streams, which can outlive it.
struct Backend {
  Backend(std::shared_ptr<Channel> channel, ClientOptions client_options)
      : options(std::move(client_options)),
        outlet(*this),
        session(channel, options.patience),
        blobs(std::move(channel), options.patience) {}

  // Makes an output that names a blob safe to acknowledge, after which the coordinator may collect
  // the blob: downloads it, or with `leave_blobs` gives the caller a grace period to do so.
  absl::Status SecureOutput(Packet& output, bool leave_blobs, absl::Time deadline) {
    return leave_blobs ? blobs.Keep(output.blob(), deadline) : blobs.Inflate(output, deadline);
  }

  const ClientOptions options;
  Outlet outlet;
  Session session;
  Blobs blobs;
};

// Tells a hook, if there is one, that this thread blocks. Make it before taking the session's lock.
class Blocking {
 public:
  explicit Blocking(const BlockHook& hook) : hook_(hook) {
    if (hook_) hook_(true);
  }
  Blocking(const Blocking&) = delete;
  Blocking& operator=(const Blocking&) = delete;
  ~Blocking() {
    if (hook_) hook_(false);
  }

 private:
  const BlockHook& hook_;
};

}  // namespace towline::client_internal

#endif  // TOWLINE_CLIENT_INTERNAL_BACKEND_H_
