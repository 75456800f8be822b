#ifndef TOWLINE_SERVER_CORE_SESSIONS_H_
#define TOWLINE_SERVER_CORE_SESSIONS_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "server/core/context.h"
#include "server/core/reader.h"
#include "server/core/retention.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

// The streams of clients: the replies that wait for a commit or for the stream, and the open waits.
class Sessions {
 public:
  Sessions(Context& context, Retention& retention) : context_(context), retention_(retention) {}

  // As in Core.
  void Open(PeerId peer, std::string name_space, bool acknowledges);
  void OnHalfClosed(PeerId peer);
  void OnWritable(PeerId peer);
  void OnClosed(PeerId peer);
  void OnCommitted();
  void OnPageLoaded();

  // Null if `peer` is no open session.
  const std::string* NamespaceOf(PeerId peer) const;

  // How many bytes of replies the client has yet to read.
  size_t backlog_bytes(PeerId peer) const;

  // Ends a call with `reply`, once `commit` is durable.
  void Answer(PeerId peer, std::unique_ptr<v1::Reply> reply, Commit commit);
  void Refuse(PeerId peer, uint64_t call, const absl::Status& status);

  absl::Status StartWait(PeerId peer, uint64_t call, const v1::WaitAllRequest& request);
  void Acknowledge(PeerId peer, uint64_t call, uint64_t position);
  void EndWait(PeerId peer, uint64_t call);

  void OnGroupChanged(GroupId group);

  // Lets the reply of the call at hand, if it is the only one, wait a millisecond for company.
  void Linger(PeerId peer);

  // Adds the next message of every session that has one to the effects.
  void Send();

 private:
  using WaitKey = std::pair<PeerId, uint64_t>;

  struct Wait {
    Reader reader;
    bool of_released_group = false;
    bool greeted = false;  // Its first response has been sent.
    bool queued = false;
  };

  struct PendingReply {
    std::unique_ptr<v1::Reply> reply;
    size_t bytes;
    Commit commit;
  };

  struct Session {
    std::string name_space;
    bool acknowledges = false;
    bool writable = true;
    bool half_closed = false;

    std::deque<PendingReply> replies;
    size_t reply_bytes = 0;
    Timers::Handle linger;

    std::map<uint64_t, Wait> waits;    // By call id.
    std::deque<uint64_t> ready_waits;  // They take turns.
  };

  void Wake(WaitKey key);
  void Send(PeerId peer, Session& session);
  bool AddReplies(Session& session, v1::SessionResponse& message, size_t& bytes);
  void AddResults(WaitKey key, Session& session, v1::SessionResponse& message, size_t& bytes);

  Context& context_;
  Retention& retention_;

  absl::node_hash_map<PeerId, Session> sessions_;
  absl::flat_hash_map<GroupId, absl::btree_set<WaitKey>> waits_of_group_;
  absl::btree_set<PeerId> stirred_;
  absl::btree_set<PeerId> waiting_for_commit_;
  std::vector<WaitKey> waits_for_commit_;
  std::vector<WaitKey> waits_for_page_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_SESSIONS_H_
