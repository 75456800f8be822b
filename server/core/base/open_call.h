#ifndef TOWLINE_SERVER_CORE_BASE_OPEN_CALL_H_
#define TOWLINE_SERVER_CORE_BASE_OPEN_CALL_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/effects.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

// A session and the id of one of its calls.
using CallKey = std::pair<PeerId, uint64_t>;

// Open calls that may have something to send.
using Wakeups = std::vector<CallKey>;

// A call that stays open: its replies are read from the state when its session can send them, so a
// slow client costs no memory. Whoever has news for it adds its key to the Wakeups. It is
// destroyed when it ends, for whatever reason.
class OpenCall {
 public:
  // Why reading stopped.
  enum class Stop : uint8_t {
    kFull,        // There is more.
    kWaiting,     // To be woken.
    kLoading,     // For a page.
    kCommitting,  // For a commit.
    kDone,
  };

  struct Turn {
    Stop stop;

    // Whether to send the reply. With kDone it is sent anyway.
    bool has_news = false;

    // If set, the reply counts against the call's window until this position is acknowledged.
    std::optional<uint64_t> position = std::nullopt;
  };

  OpenCall() = default;
  OpenCall(const OpenCall&) = delete;
  OpenCall& operator=(const OpenCall&) = delete;
  virtual ~OpenCall() = default;

  // An error ends the call, even while its window is closed.
  virtual absl::Status Check() const { return absl::OkStatus(); }

  // Fills in the next response, and adds its size to `message_bytes`, which is below kBatchBytes
  // and stays within the limit of a message. Follows a Check that passed.
  virtual absl::StatusOr<Turn> Read(v1::Reply& reply, size_t& message_bytes) = 0;

  virtual void Acknowledge(uint64_t /*position*/) {}
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_BASE_OPEN_CALL_H_
