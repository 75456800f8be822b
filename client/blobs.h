#ifndef TOWLINE_CLIENT_BLOBS_H_
#define TOWLINE_CLIENT_BLOBS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/net/channel.h"
#include "towline/v1/packet.pb.h"

namespace towline {

// Moves data that is too large for a packet to and from the coordinator, 2 MiB at a time.
//
// Calls block, so they are not for a link's thread. They ride through an outage of up to
// `patience`. A blob that no task names is deleted after some minutes. Thread-safe.
class Blobs {
 public:
  // Returns up to `max_bytes` from `offset`, and nothing only at the end. The content is read more
  // than once: for its digest, to send it, and again if the coordinator restarts meanwhile.
  using Reader = absl::FunctionRef<absl::StatusOr<std::string>(uint64_t offset, size_t max_bytes)>;

  // Takes the pieces of a blob in order, each once. An error ends the download.
  using Sink = absl::FunctionRef<absl::Status(absl::string_view piece)>;

  explicit Blobs(std::shared_ptr<Channel> channel, absl::Duration patience = absl::Minutes(1));

  // These store content, unless the coordinator has it already.
  absl::StatusOr<v1::BlobRef> Put(absl::string_view data,
                                  absl::Time deadline = absl::InfiniteFuture());
  absl::StatusOr<v1::BlobRef> PutFile(const std::string& path,
                                      absl::Time deadline = absl::InfiniteFuture());
  absl::StatusOr<v1::BlobRef> PutFrom(Reader reader, absl::Time deadline = absl::InfiniteFuture());

  // DATA_LOSS if the content does not match its digest. `sink` has had it by then.
  absl::Status Get(const v1::BlobRef& blob, Sink sink,
                   absl::Time deadline = absl::InfiniteFuture());

  // Starts the blob's grace period anew. NOT_FOUND if it is gone.
  absl::Status Keep(const v1::BlobRef& blob, absl::Time deadline = absl::InfiniteFuture());

  // If `packet` is over `max_bytes` when encoded, moves its data into a blob.
  absl::Status Deflate(v1::Packet& packet, size_t max_bytes,
                       absl::Time deadline = absl::InfiniteFuture());

  // If `packet` names a blob, replaces the name with the data.
  absl::Status Inflate(v1::Packet& packet, absl::Time deadline = absl::InfiniteFuture());

  // Makes running calls end with CANCELLED after their current piece, and later ones at once.
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::Status Call(absl::string_view method, const google::protobuf::MessageLite& request,
                    google::protobuf::MessageLite& response, absl::Time deadline);
  absl::Status Upload(const v1::BlobRef& blob, Reader reader, absl::Time deadline);

  // Waits for `pause`, and returns CANCELLED as soon as Stop has been called.
  absl::Status Pause(absl::Duration pause) ABSL_LOCKS_EXCLUDED(mutex_);

  const std::shared_ptr<Channel> channel_;
  const absl::Duration patience_;

  absl::Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace towline

#endif  // TOWLINE_CLIENT_BLOBS_H_
