#include "server/core/core.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/memory/memory.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/core/calls.h"
#include "server/core/monitor.h"
#include "server/core/parts.h"
#include "server/core/recovery.h"

namespace towline::core {
namespace {

// Peers are not read while more than this waits for the disk, or for a session to read its replies.
constexpr size_t kUncommittedBytesBeforePause = 16 * kMiB;
constexpr size_t kUnreadBytesBeforePause = 4 * kMiB;

// Calls `handle` for all that is in `items` now, and returns whether there was anything.
template <typename Items, typename Handler>
bool WorkOff(Items& items, Handler handle) {
  if (items.empty()) return false;
  for (const auto& item : std::exchange(items, {})) handle(item);
  return true;
}

// These do one kind of outstanding work, and return whether there was any.

bool StepQueues(Parts& parts) {
  Agenda& agenda = parts.context.agenda;
  const auto end_writer = [&](const Agenda::EndedGenerator& generator) {
    parts.transfers.OnGeneratorEnded(generator);
  };
  const auto expire = [&](QueueId id) {
    Queue* queue = parts.queues.Find(id);
    if (queue != nullptr && parts.queues.Expired(*queue)) parts.transfers.Delete(*queue);
  };
  const auto serve = [&](QueueId id) {
    if (Queue* queue = parts.queues.Find(id)) parts.transfers.Serve(*queue);
  };
  return WorkOff(agenda.ended_generators, end_writer) || WorkOff(agenda.idle_queues, expire) ||
         WorkOff(agenda.queues, serve) || parts.queues.Write();
}

bool Step(Parts& parts) {
  Context& context = parts.context;
  Agenda& agenda = context.agenda;
  const auto cancel = [&](Agenda::Abandoned abandoned) {
    Worker* worker = context.workers.Find(abandoned.worker);
    if (worker != nullptr) parts.attempts.Cancel(*worker, abandoned.attempt);
  };
  const auto detach = [&](TaskKey key) {
    if (const TaskHandle task = context.groups.Find(key)) parts.dependencies.Detach(*task.chunk);
  };
  const auto release = [&](GroupId id) {
    if (Group* group = context.groups.Find(id)) parts.retention.Release(*group);
  };
  const auto announce = [&](GroupId id) {
    parts.waits.OnGroupChanged(id);
    if (Group* group = context.groups.Find(id)) parts.retention.Review(*group);
  };
  const auto delete_topics = [&](const std::pair<std::string, GroupId>& group) {
    parts.topics.DeleteOfGroup(group.first, group.second);
  };
  return context.journal.RunOne() || WorkOff(agenda.abandoned, cancel) ||
         WorkOff(agenda.orphans, release) ||
         WorkOff(agenda.decided, [&](TaskKey key) { parts.dependencies.OnDecided(key); }) ||
         WorkOff(agenda.finished_chunks, detach) ||
         WorkOff(agenda.spent_chunks, [&](TaskKey key) { parts.retention.Shed(key); }) ||
         WorkOff(agenda.pins, [&](PinKey key) { parts.pins.Review(key); }) ||
         parts.ledger.CloseUpdates() || WorkOff(agenda.changed, announce) ||
         context.timers.RunOne(context.now) || parts.dispatcher.Run() || StepQueues(parts) ||
         WorkOff(agenda.released, delete_topics) ||
         WorkOff(agenda.notices, [&](const Notice& notice) { parts.topics.Publish(notice); }) ||
         parts.topics.Write() || parts.teams.Write() ||
         WorkOff(agenda.woken, [&](const CallKey& key) { parts.sessions.Wake(key); });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Core>> Core::Recover(const Options& options, absl::Time now,
                                                    Scan scan,
                                                    const std::vector<v1::BlobRef>& blobs) {
  auto parts = std::make_unique<Parts>(options, now);
  TOWLINE_RETURN_IF_ERROR(RecoverState(*parts, scan, blobs));
  return absl::WrapUnique(new Core(std::move(parts)));
}

Core::Core(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Core::~Core() = default;

void Core::SetTime(absl::Time now) { parts_->context.now = std::max(parts_->context.now, now); }

void Core::OpenSession(PeerId peer, std::string name_space, bool acknowledges) {
  parts_->sessions.Open(peer, std::move(name_space), acknowledges);
}

void Core::OnCall(PeerId peer, const v1::Call& call) {
  const Journal& journal = parts_->context.journal;
  const size_t before = journal.open_bytes();
  HandleCall(*parts_, peer, call);
  if (const size_t bytes = journal.open_bytes() - before; bytes > 0) {
    parts_->commit_shares.OnPut(peer, bytes, parts_->context.now);
  }
}

void Core::Refuse(PeerId peer, uint64_t call, const absl::Status& status) {
  if (parts_->sessions.NamespaceOf(peer) != nullptr) parts_->sessions.Refuse(peer, call, status);
}

v1::GroupRef::KindCase Core::KindOfGroup(uint64_t id) const {
  const Group* group = parts_->context.groups.Find(id);
  return group == nullptr ? v1::GroupRef::KIND_NOT_SET : group->record.ref().kind_case();
}

void Core::OnSessionHalfClosed(PeerId peer) { parts_->sessions.OnHalfClosed(peer); }

void Core::OpenWorker(PeerId peer, std::string name_space) {
  parts_->roster.Open(peer, std::move(name_space));
}

void Core::OnWorkRequest(PeerId peer, const v1::WorkRequest& request) {
  parts_->roster.OnRequest(peer, request);
}

void Core::OnWritable(PeerId peer) {
  parts_->roster.OnWritable(peer);
  parts_->sessions.OnWritable(peer);
}

void Core::OnClosed(PeerId peer) {
  parts_->roster.OnClosed(peer);
  parts_->sessions.OnClosed(peer);
}

bool Core::WantsInput(PeerId peer) const {
  if (parts_->commit_shares.IsUsedUp(peer, parts_->context.now)) return false;
  return parts_->context.journal.pending_bytes() < kUncommittedBytesBeforePause &&
         parts_->sessions.backlog_bytes(peer) < kUnreadBytesBeforePause;
}

void Core::OnCommitted() {
  parts_->context.journal.OnCommitted();
  parts_->roster.OnCommitted();
  parts_->sessions.OnCommitted();
}

void Core::OnPageLoaded(RowId row, absl::StatusOr<std::string> page) {
  parts_->context.pages.OnLoaded(row, std::move(page));
  parts_->transfers.OnPageLoaded();
  parts_->sessions.OnPageLoaded();
}

void Core::OnBlobWritten(const v1::BlobRef& blob) {
  Context& context = parts_->context;
  context.blobs.Keep(blob, context.now + context.options.blob_grace);
}

bool Core::KeepBlob(const v1::BlobRef& blob) {
  if (!parts_->context.blobs.Contains(blob)) return false;
  OnBlobWritten(blob);
  return true;
}

Monitor Core::monitor() { return Monitor(*parts_); }

Effects Core::Flush() {
  Context& context = parts_->context;
  Agenda& agenda = context.agenda;
  do {
    // Every consequence of a change goes into the same transaction as the change.
    while (Step(*parts_)) {
    }
    WorkOff(agenda.stirred, [&](WorkerNumber number) {
      if (Worker* worker = context.workers.Find(number)) parts_->roster.Send(*worker);
    });
    // This is where Gets lease items, which makes room, or leave them to others.
    parts_->sessions.Send();
    WorkOff(agenda.offering_queues, [&](QueueId id) { agenda.queues.insert(id); });
  } while (!agenda.queues.empty());
  context.pages.Trim();

  Effects effects = std::exchange(context.effects, {});
  effects.transaction = context.journal.Cut();
  if (effects.transaction.has_value()) parts_->commit_shares.OnCut();
  effects.loads = context.pages.TakeLoads();
  effects.unused_blobs = context.blobs.TakeUnused();
  effects.wake_time = context.timers.next_time();
  return effects;
}

}  // namespace towline::core
