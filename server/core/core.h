#ifndef TOWLINE_SERVER_CORE_CORE_H_
#define TOWLINE_SERVER_CORE_CORE_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "server/core/effects.h"
#include "server/core/options.h"
#include "server/core/row.h"
#include "towline/v1/coordinator.pb.h"
#include "towline/v1/worker.pb.h"

namespace towline::core {

class Monitor;
struct Parts;

// All of a coordinator's decisions, with no thread, clock or I/O: the same inputs in the same order
// give the same effects. The server and the simulator both drive it, in a loop:
//
//   core->SetTime(now);
//   core->On...(...);                  // Whatever has happened, any number of times.
//   Effects effects = core->Flush();   // Then carry these out.
//
// If a commit fails, or its fate is unknown, destroy the core and recover another from the store.
//
// Nothing that a peer sends can make it crash. Calls for a peer that it has closed are ignored.
// Not thread-safe.
class Core {
 public:
  // Calls its argument for every committed row, in the order of ids and without pages.
  using RowVisitor = absl::FunctionRef<absl::Status(const Row&)>;
  using Scan = absl::FunctionRef<absl::Status(RowVisitor)>;

  // Rebuilds the state from a store, which may be empty, and from the blobs that exist. Fails with
  // DATA_LOSS if the rows make no sense. The first Flush has a transaction, and no peer may be
  // opened until that is committed.
  static absl::StatusOr<std::unique_ptr<Core>> Recover(const Options& options, absl::Time now,
                                                       Scan scan,
                                                       const std::vector<v1::BlobRef>& blobs);

  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  ~Core();

  // Time never goes back: an earlier `now` is ignored.
  void SetTime(absl::Time now);

  // A client's stream. It starts out writable. Without `acknowledges` its waits do not pause for
  // Acknowledge, which suits a driver that turns one plain RPC into a session.
  void OpenSession(PeerId peer, std::string name_space, bool acknowledges);
  void OnCall(PeerId peer, const v1::Call& call);

  // Instead of OnCall, for a call that its driver will not allow.
  void Refuse(PeerId peer, uint64_t call, const absl::Status& status);

  // How the group with this id was first referred to, or KIND_NOT_SET if there is none.
  v1::GroupRef::KindCase KindOfGroup(uint64_t id) const;

  // Whether the task is of the session's namespace, has this handler, and is on a worker, or may be
  // on one that has yet to come back after a restart.
  bool IsHeld(PeerId session, const v1::TaskRef& task, absl::string_view handler) const;

  // The client sends no more. The core closes the stream after the last reply.
  void OnSessionHalfClosed(PeerId peer);

  // A worker's stream. It starts out writable.
  void OpenWorker(PeerId peer, std::string name_space);
  void OnWorkRequest(PeerId peer, const v1::WorkRequest& request);

  // A peer that has just been opened takes stand-ins as they are. See BlobRef.stands_in.
  void AllowStandIns(PeerId peer);

  // The last message to `peer` has been written.
  void OnWritable(PeerId peer);

  // The stream is broken, or a worker has half-closed it.
  void OnClosed(PeerId peer);

  // Whether to read more from `peer`. False while the store, or the peer itself, lags too far
  // behind, or the peer has had its share of the next commit; ask again after each Flush.
  bool WantsInput(PeerId peer) const;

  // The transaction of Effects is durable.
  void OnCommitted();

  // Answers one of Effects::loads. An error means that the page is damaged or, if the row was
  // erased meanwhile, gone.
  void OnPageLoaded(RowId row, absl::StatusOr<std::string> page);

  // Answers one of Effects::blob_loads. Without `content` it is tried again later, so call
  // OnBlobLost first if the blob is damaged or gone.
  void OnBlobLoaded(const v1::BlobRef& blob, std::optional<std::string> content);

  // A blob is durable, and may be named by packets. It gets a grace period unless its writer says
  // that it is `leased`, and something does keep it.
  void OnBlobWritten(const v1::BlobRef& blob, bool leased = false);

  // A blob was found damaged, and is deleted. What names it gets it back if it is written again.
  // Returns false if there was no such blob.
  bool OnBlobLost(const v1::BlobRef& blob);

  // Starts a blob's grace period anew. False if there is no such blob.
  bool KeepBlob(const v1::BlobRef& blob);

  Effects Flush();

  // See monitor.h.
  Monitor monitor();

 private:
  explicit Core(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_CORE_H_
