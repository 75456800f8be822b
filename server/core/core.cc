#include "server/core/core.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "absl/memory/memory.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/core/calls/call_table.h"
#include "server/core/monitor.h"
#include "server/core/parts.h"
#include "server/core/recovery.h"

namespace towline::core {
namespace {

// Peers are not read while more than this waits for the disk, or for a session to read its replies.
constexpr size_t kUncommittedBytesBeforePause = 16 * kMiB;
constexpr size_t kUnreadBytesBeforePause = 4 * kMiB;

// The phases of a step. Each does some of its outstanding work, and returns whether there was any.
// A phase runs only while all before it have nothing to do, so it sees their work complete.

// What a commit has made durable counts before anything is decided.
bool AfterCommits(Parts& parts) { return parts.context.journal.RunOne(); }

// These three stop attempts and end tasks, which can end more.
bool StopAbandoned(Parts& parts) { return parts.workers.StopAbandoned(parts.task_tables.news); }
bool SettleTasks(Parts& parts) { return parts.tasks.Settle(); }
bool ReviewPins(Parts& parts) { return parts.workers.ReviewPins(parts.task_tables.pins); }

// By now an end has all its consequences, which go into the same rows.
bool PublishResults(Parts& parts) { return parts.tasks.Publish(); }

// Only now, so that no time-out or expiry overtakes what has already happened.
bool FireTimer(Parts& parts) { return parts.context.timers.RunOne(parts.context.now); }

// It is settled which tasks are ready, and which slots are free.
bool Dispatch(Parts& parts) { return parts.workers.dispatcher.Run(); }

// Tasks change queues and topics, and never the other way round. So these write each row once.
bool StepQueues(Parts& parts) { return parts.queues.Step(parts.task_tables.news); }
bool StepEvents(Parts& parts) { return parts.events.Step(parts.task_tables.news, parts.notices); }

// Every phase can have news for an open call.
bool WakeCalls(Parts& parts) {
  return WorkOff(parts.wakeups, [&parts](const CallKey& key) { parts.sessions.Wake(key); });
}

constexpr std::array kPhases = {AfterCommits,   StopAbandoned, SettleTasks, ReviewPins,
                                PublishResults, FireTimer,     Dispatch,    StepQueues,
                                StepEvents,     WakeCalls};

bool Step(Parts& parts) {
  return std::ranges::any_of(kPhases, [&parts](auto* phase) { return phase(parts); });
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
  const Group* group = parts_->task_tables.groups.Find(id);
  return group == nullptr ? v1::GroupRef::KIND_NOT_SET : group->record.ref().kind_case();
}

bool Core::IsHeld(PeerId session, const v1::TaskRef& task, absl::string_view handler) const {
  const std::string* name_space = parts_->sessions.NamespaceOf(session);
  if (name_space == nullptr) return false;
  const TaskHandle found = parts_->task_tables.groups.Find(*name_space, TaskKey::Of(task));
  return found && found.spec().handler == handler && parts_->workers.roster.MayBeHeld(found);
}

void Core::OnSessionHalfClosed(PeerId peer) { parts_->sessions.OnHalfClosed(peer); }

void Core::OpenWorker(PeerId peer, std::string name_space) {
  parts_->workers.roster.Open(peer, std::move(name_space));
}

void Core::OnWorkRequest(PeerId peer, const v1::WorkRequest& request) {
  parts_->workers.roster.OnRequest(peer, request);
}

void Core::AllowStandIns(PeerId peer) { parts_->context.stand_ins.AddReader(peer); }

void Core::OnWritable(PeerId peer) {
  parts_->workers.roster.OnWritable(peer);
  parts_->sessions.OnWritable(peer);
}

void Core::OnClosed(PeerId peer) {
  parts_->workers.roster.OnClosed(peer);
  parts_->sessions.OnClosed(peer);
  parts_->context.stand_ins.RemoveReader(peer);
}

bool Core::WantsInput(PeerId peer) const {
  if (parts_->commit_shares.IsUsedUp(peer, parts_->context.now)) return false;
  return parts_->context.journal.pending_bytes() < kUncommittedBytesBeforePause &&
         parts_->sessions.backlog_bytes(peer) < kUnreadBytesBeforePause;
}

void Core::OnCommitted() {
  parts_->context.journal.OnCommitted();
  parts_->workers.roster.OnCommitted();
  parts_->sessions.OnCommitted();
}

void Core::OnPageLoaded(RowId row, absl::StatusOr<std::string> page) {
  parts_->context.pages.OnLoaded(row, std::move(page));
  parts_->workers.pins.OnPageLoaded();
  parts_->queues.transfers.OnPageLoaded();
  parts_->sessions.OnPageLoaded();
}

void Core::OnBlobLoaded(const v1::BlobRef& blob, std::optional<std::string> content) {
  parts_->context.stand_ins.OnLoaded(blob, std::move(content));
  parts_->sessions.OnPageLoaded();
}

void Core::OnBlobWritten(const v1::BlobRef& blob, bool leased) {
  Context& context = parts_->context;
  if (!leased || !context.blobs.IsUsed(blob.sha256())) {
    context.blobs.Keep(blob.sha256(), context.now + context.options.blob_grace);
  }
  context.blobs.SetPresent(blob);
}

bool Core::OnBlobLost(const v1::BlobRef& blob) { return parts_->context.blobs.SetAbsent(blob); }

bool Core::KeepBlob(const v1::BlobRef& blob) {
  if (!parts_->context.blobs.Contains(blob)) return false;
  OnBlobWritten(blob);
  return true;
}

Monitor Core::monitor() { return Monitor(*parts_); }

Effects Core::Flush() {
  Context& context = parts_->context;
  do {
    // Every consequence of a change goes into the same transaction as the change.
    while (Step(*parts_)) {
    }
    parts_->workers.Send();
    parts_->sessions.Send();
  } while (parts_->queues.AfterSending());
  context.pages.Trim();

  Effects effects = std::exchange(parts_->effects, {});
  effects.transaction = context.journal.Cut();
  if (effects.transaction.has_value()) parts_->commit_shares.OnCut();
  effects.loads = context.pages.TakeLoads();
  effects.blob_loads = context.stand_ins.TakeLoads();
  for (const Close& close : effects.closes) context.stand_ins.RemoveReader(close.peer);
  effects.unused_blobs = context.blobs.TakeUnused();
  effects.wake_time = context.timers.next_time();
  return effects;
}

}  // namespace towline::core
