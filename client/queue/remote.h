// Queues on a coordinator. Their handles ride through its restarts, for ClientOptions::patience,
// and move packets of any size. They can outlive their client, and fail once it is closed.

#ifndef TOWLINE_CLIENT_QUEUE_REMOTE_H_
#define TOWLINE_CLIENT_QUEUE_REMOTE_H_

#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "client/client.h"
#include "client/queue/queue.h"
#include "towline/v1/queue.pb.h"

namespace towline {

// Creates the queue if there is none. If there is, `options` are ignored. A name is 1 to 256 ASCII
// letters, digits and characters of "._-/:".
absl::StatusOr<Queue> OpenQueue(Client& client, absl::string_view name,
                                const QueueOptions& options = {},
                                absl::Time deadline = absl::InfiniteFuture());

// A handle to a queue that should exist. It makes no call and creates nothing, so only a bad name
// fails here. If there is no such queue, the handle's calls fail with NOT_FOUND.
absl::StatusOr<Queue> AttachQueue(Client& client, absl::string_view name);

// By name.
absl::StatusOr<std::vector<v1::QueueInfo>> ListQueues(Client& client,
                                                      absl::Time deadline = absl::InfiniteFuture());

}  // namespace towline

#endif  // TOWLINE_CLIENT_QUEUE_REMOTE_H_
