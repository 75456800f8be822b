// Turns a caller's arguments into parts of requests, on the caller's thread and with no lock held.
//
// The coordinator checks requests too. Checked here is what would hurt others: a message that
// cannot be parsed ends the whole session, and one bad input gets its whole batch refused.

#ifndef TOWLINE_CLIENT_INTERNAL_REQUESTS_H_
#define TOWLINE_CLIENT_INTERNAL_REQUESTS_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "client/codec.h"
#include "client/internal/backend.h"
#include "client/options.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::client_internal {

// All that the tasks of one batch have in common.
struct Recipe {
  // An encoded SubmitRequest without its group and inputs. As bytes it is quick to compare.
  std::string header;
  bool durable = true;
  bool leave_blobs = false;
  bool pinned = false;

  bool operator==(const Recipe&) const = default;
};

// Waits for the dependencies to be accepted, and uploads a large shared packet.
absl::StatusOr<Recipe> MakeRecipe(Backend& backend, const GroupRef& group,
                                  absl::string_view handler, const SubmitOptions& options);

// Checks an input and its key, if it has one, and uploads the input if it is large.
absl::Status PrepareInput(Backend& backend, Input& input, const std::string* key,
                          absl::Time deadline);

// Checks all of a packet but the size of its data.
absl::Status CheckPacket(const Packet& packet);

// Checks a packet, and moves its data into a blob if it is over `max_bytes`.
absl::Status PreparePacket(Backend& backend, Packet& packet, size_t max_bytes, absl::Time deadline);

// The most that one of a broadcast's `count` inputs may take, so that all fit in one request.
size_t MaxBroadcastInputBytes(size_t count);

// Fills in all of a RetryRequest's corrections but the inputs.
absl::Status WriteCorrections(Backend& backend, const RetryOptions& options, v1::RetryRequest& out);

absl::Status CheckLimit(absl::string_view what, size_t size, size_t limit, absl::string_view unit);
absl::Status CheckName(absl::string_view what, absl::string_view name);

// Refuses an anonymous group, which only a submission can name.
absl::Status WriteGroup(const GroupRef& group, v1::GroupRef& out);

absl::Status WriteIndices(const std::vector<uint64_t>& indices,
                          google::protobuf::RepeatedField<uint64_t>& out);

v1::Order ToProto(Order order);

}  // namespace towline::client_internal

#endif  // TOWLINE_CLIENT_INTERNAL_REQUESTS_H_
