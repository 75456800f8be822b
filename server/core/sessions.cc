#include "server/core/sessions.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "server/core/validate.h"

namespace towline::core {
namespace {

// An upper bound on what a reply takes beside its content, on the wire or in memory.
constexpr size_t kReplyOverheadBytes = 128;

}  // namespace

void Sessions::Open(PeerId peer, std::string name_space, bool acknowledges) {
  Session& session = sessions_[peer];
  session.name_space = std::move(name_space);
  session.acknowledges = acknowledges;
}

void Sessions::OnHalfClosed(PeerId peer) {
  const auto session = sessions_.find(peer);
  if (session == sessions_.end()) return;
  session->second.half_closed = true;
  // No Acknowledge can come any more.
  session->second.acknowledges = false;
  for (const auto& wait : session->second.waits) Wake({peer, wait.first});
  stirred_.insert(peer);
}

void Sessions::OnWritable(PeerId peer) {
  const auto session = sessions_.find(peer);
  if (session == sessions_.end()) return;
  session->second.writable = true;
  stirred_.insert(peer);
}

void Sessions::OnClosed(PeerId peer) {
  const auto session = sessions_.find(peer);
  if (session == sessions_.end()) return;
  while (!session->second.waits.empty()) EndWait(peer, session->second.waits.begin()->first);
  sessions_.erase(session);
}

void Sessions::OnCommitted() {
  for (const PeerId peer : std::exchange(waiting_for_commit_, {})) stirred_.insert(peer);
  for (const WaitKey& key : std::exchange(waits_for_commit_, {})) Wake(key);
}

void Sessions::OnPageLoaded() {
  for (const WaitKey& key : std::exchange(waits_for_page_, {})) Wake(key);
}

const std::string* Sessions::NamespaceOf(PeerId peer) const {
  const auto session = sessions_.find(peer);
  return session == sessions_.end() ? nullptr : &session->second.name_space;
}

size_t Sessions::backlog_bytes(PeerId peer) const {
  const auto session = sessions_.find(peer);
  return session == sessions_.end() ? 0 : session->second.reply_bytes;
}

void Sessions::Answer(PeerId peer, std::unique_ptr<v1::Reply> reply, Commit commit) {
  Session& session = sessions_.at(peer);
  reply->set_last(true);
  const size_t bytes = reply->ByteSizeLong() + kReplyOverheadBytes;
  session.replies.push_back({std::move(reply), bytes, commit});
  session.reply_bytes += bytes;
  stirred_.insert(peer);
}

void Sessions::Refuse(PeerId peer, uint64_t call, const absl::Status& status) {
  auto reply = std::make_unique<v1::Reply>();
  reply->set_id(call);
  reply->mutable_refusal()->set_code(static_cast<int>(status.code()));
  reply->mutable_refusal()->set_message(ToUtf8(status.message(), 2 * kKiB));
  // A refusal tells of the state too: that a group is gone, say.
  Answer(peer, std::move(reply), context_.journal.latest());
}

absl::Status Sessions::StartWait(PeerId peer, uint64_t call, const v1::WaitAllRequest& request) {
  Session& session = sessions_.at(peer);
  if (session.waits.contains(call)) {
    return absl::InvalidArgumentError(absl::StrCat("the call id ", call, " is in use"));
  }
  if (session.waits.size() >= kMaxWaitsPerSession) {
    return OverLimit("the session", session.waits.size() + 1, kMaxWaitsPerSession, "open waits");
  }
  // A worker may read what a released group keeps for its dependants.
  Group* group = request.indices().empty() ? nullptr : context_.groups.Find(request.group().id());
  const auto is_kept = [group](uint64_t index) {
    const TaskHandle task = group->Find(index);
    return task && task.chunk->pins > 0 && task->state == Task::State::kDone;
  };
  const bool of_released_group = group != nullptr && group->record.released() &&
                                 group->record.name_space() == session.name_space &&
                                 std::ranges::all_of(request.indices(), is_kept);
  if (!of_released_group) {
    TOWLINE_ASSIGN_OR_RETURN(group, context_.groups.Resolve(session.name_space, request.group()));
  }
  TOWLINE_ASSIGN_OR_RETURN(Reader reader, Reader::Open(*group, request));

  session.waits.emplace(call, Wait{std::move(reader), of_released_group});
  waits_of_group_[group->id].insert({peer, call});
  ++group->readers;
  retention_.Review(*group);
  Wake({peer, call});
  return absl::OkStatus();
}

void Sessions::Acknowledge(PeerId peer, uint64_t call, uint64_t position) {
  Session& session = sessions_.at(peer);
  const auto wait = session.waits.find(call);
  if (wait == session.waits.end()) return;
  Reader& reader = wait->second.reader;
  const bool was_paused = !reader.window_open();
  reader.Acknowledge(position);
  if (was_paused) Wake({peer, call});

  Group* group = context_.groups.Find(reader.group_id());
  if (group != nullptr && group->anonymous()) retention_.Consume(reader.TakeConsumed(*group));
}

void Sessions::EndWait(PeerId peer, uint64_t call) {
  const auto wait = sessions_.at(peer).waits.extract(call);
  if (wait.empty()) return;
  stirred_.insert(peer);
  const auto waits = waits_of_group_.find(wait.mapped().reader.group_id());
  waits->second.erase({peer, call});
  if (Group* group = context_.groups.Find(waits->first)) {
    --group->readers;
    group->anonymous() ? retention_.Touch(*group) : retention_.Review(*group);
  }
  if (waits->second.empty()) waits_of_group_.erase(waits);
}

void Sessions::OnGroupChanged(GroupId group) {
  const auto waits = waits_of_group_.find(group);
  if (waits == waits_of_group_.end()) return;
  for (const WaitKey& key : waits->second) Wake(key);
}

void Sessions::Wake(WaitKey key) {
  const auto session = sessions_.find(key.first);
  if (session == sessions_.end()) return;
  const auto wait = session->second.waits.find(key.second);
  if (wait == session->second.waits.end() || std::exchange(wait->second.queued, true)) return;
  session->second.ready_waits.push_back(key.second);
  stirred_.insert(key.first);
}

void Sessions::Linger(PeerId peer) {
  Session& session = sessions_.at(peer);
  if (!session.replies.empty()) return;
  session.linger = context_.timers.At(context_.now + absl::Milliseconds(1),
                                      [this, peer] { stirred_.insert(peer); });
}

void Sessions::Send() {
  while (!stirred_.empty()) {
    const PeerId peer = stirred_.extract(stirred_.begin()).value();
    const auto session = sessions_.find(peer);
    if (session != sessions_.end() && session->second.writable) Send(peer, session->second);
  }
}

void Sessions::Send(PeerId peer, Session& session) {
  const size_t held_back = session.linger.pending() ? 1 : 0;
  if (session.replies.size() > held_back || !session.ready_waits.empty()) {
    session.linger.Cancel();
    Boxed<v1::SessionResponse> message;
    size_t bytes = 0;
    // Results follow the replies that are due, so a client knows a task before it gets its result.
    if (AddReplies(session, *message, bytes)) {
      for (size_t turns = session.ready_waits.size(); turns > 0 && bytes < kBatchBytes; --turns) {
        const uint64_t call = session.ready_waits.front();
        session.ready_waits.pop_front();
        AddResults({peer, call}, session, *message, bytes);
      }
    }
    if (!session.replies.empty()) waiting_for_commit_.insert(peer);
    if (!message->replies().empty()) {
      session.writable = false;
      context_.effects.to_sessions.push_back({peer, std::move(message)});
    }
  }
  if (session.half_closed && session.replies.empty() && session.waits.empty()) {
    context_.effects.closes.push_back({peer, absl::OkStatus()});
    sessions_.erase(peer);
  }
}

// Returns whether all replies that are due have fitted.
bool Sessions::AddReplies(Session& session, v1::SessionResponse& message, size_t& bytes) {
  bool all = true;
  for (PendingReply& pending : session.replies) {
    if (!context_.journal.IsDurable(pending.commit)) continue;
    all = bytes < kBatchBytes;
    if (!all) break;
    bytes += pending.bytes;
    session.reply_bytes -= pending.bytes;
    message.mutable_replies()->AddAllocated(pending.reply.release());
  }
  std::erase_if(session.replies, [](const PendingReply& pending) { return !pending.reply; });
  return all;
}

void Sessions::AddResults(WaitKey key, Session& session, v1::SessionResponse& message,
                          size_t& bytes) {
  const auto [peer, call] = key;
  const auto found = session.waits.find(call);
  if (found == session.waits.end()) return;
  Wait& wait = found->second;
  wait.queued = false;

  Group* group = context_.groups.Find(wait.reader.group_id());
  if (group == nullptr || (group->record.released() && !wait.of_released_group)) {
    Refuse(peer, call, absl::NotFoundError("the group was released"));
    return EndWait(peer, call);
  }
  if (!wait.reader.CanRead(context_.journal, *group)) return waits_for_commit_.push_back(key);
  if (session.acknowledges && !wait.reader.window_open()) return;

  v1::Reply& reply = *message.add_replies();
  v1::WaitAllResponse& response = *reply.mutable_wait_all();
  const absl::StatusOr<Reader::Stop> stop =
      wait.reader.Read(context_.pages, *group, response, bytes);
  const bool ends = !stop.ok() || *stop == Reader::Stop::kDone;
  const bool is_news = !std::exchange(wait.greeted, true) || !response.results().empty();
  if (stop.ok() && (ends || is_news || *stop == Reader::Stop::kFull)) {
    reply.set_id(call);
    reply.set_last(ends);
    bytes += kReplyOverheadBytes;
    if (session.acknowledges && !ends && !response.results().empty()) {
      wait.reader.OnSent(response.ByteSizeLong());
    }
  } else {
    message.mutable_replies()->RemoveLast();
  }

  if (!stop.ok()) Refuse(peer, call, stop.status());
  if (ends) return EndWait(peer, call);
  if (*stop == Reader::Stop::kFull) Wake(key);
  if (*stop == Reader::Stop::kLoading) waits_for_page_.push_back(key);
}

}  // namespace towline::core
