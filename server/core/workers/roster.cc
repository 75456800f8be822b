#include "server/core/workers/roster.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/time.h"
#include "server/core/validate/validate.h"

namespace towline::core {
namespace {

// How long the host of a worker that has said goodbye may take to report why.
constexpr absl::Duration kPatienceWithHost = absl::Seconds(10);

absl::Status HostHasEnded() {
  return absl::AbortedError("the task that hosts this worker has ended");
}

template <typename Message>
std::optional<TaskKey> HostOf(const Message& message) {
  return message.has_host() ? std::optional(TaskKey::Of(message.host())) : std::nullopt;
}

void TakeOffer(const v1::Hello& hello, Worker& worker) {
  worker.earlier_streams = hello.earlier_streams();
  worker.handlers = {hello.handlers().begin(), hello.handlers().end()};
  worker.labels = {hello.labels().begin(), hello.labels().end()};
  worker.resources = {hello.resources().begin(), hello.resources().end()};
  worker.slots = std::max<size_t>(hello.slots(), 1);
  worker.prefetches = hello.capabilities().prefetch();
  worker.reads_blobs = hello.capabilities().blobs();
  worker.reads_packs = hello.capabilities().packed_tasks();
  worker.reads_typed_packs = hello.capabilities().typed_packs();
  worker.runs_without_slot = hello.capabilities().without_slot();
  worker.max_parked_alike = hello.capabilities().max_parked_alike();
}

}  // namespace

void Roster::Open(PeerId peer, std::string name_space) {
  streams_[peer].name_space = std::move(name_space);
}

void Roster::OnRequest(PeerId peer, const v1::WorkRequest& request) {
  const auto stream = streams_.find(peer);
  if (stream == streams_.end()) return;
  if (request.has_hello() != (stream->second.worker == nullptr)) {
    return Close(peer, absl::InvalidArgumentError(
                           "the first message of a stream, and no other, must have a `hello`"));
  }
  if (absl::Status valid = Validate(request.packed_outcomes()); !valid.ok()) {
    return Close(peer, std::move(valid));
  }
  if (request.has_hello()) {
    if (absl::Status joined = Join(peer, request.hello()); !joined.ok()) {
      return Close(peer, std::move(joined));
    }
  }

  Worker& worker = *streams_.at(peer).worker;
  if (request.draining()) worker.connection->draining = true;
  attempts_.OnReport(worker, request);
  workers_.Stir(worker);
  if (request.goodbye()) OnGoodbye(worker);
}

void Roster::OnGoodbye(Worker& worker) {
  effects_.closes.push_back({worker.connection->peer, absl::OkStatus()});
  if (!worker.host.has_value()) return Remove(worker, /*said_goodbye=*/true);
  // Its tasks stay as they are until the host's result can say why they fail.
  worker.grace = kPatienceWithHost;
  Save(worker);
  Disconnect(worker);
  StartGrace(worker);
}

absl::Status Roster::Join(PeerId peer, const v1::Hello& hello) {
  if (const absl::Status valid = Validate(hello); !valid.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("hello: ", valid.message()));
  }
  const std::string name_space = streams_.at(peer).name_space;
  const std::string name =
      hello.name().empty() ? absl::StrCat("worker-", context_.journal.NewId()) : hello.name();
  const v1::Capabilities& capabilities = hello.capabilities();
  const bool adopts = capabilities.has_adoption_grace();
  const std::optional<TaskKey> host = HostOf(hello);
  if (host.has_value()) {
    const TaskHandle task = groups_.Find(name_space, *host);
    if (!task || task->finished()) return HostHasEnded();
  }

  Worker* worker = workers_.Find(name_space, name);
  const bool returns = worker != nullptr && adopts && worker->grace &&
                       worker->incarnation == hello.incarnation() && worker->host == host;
  if (returns && hello.earlier_streams() < worker->earlier_streams) {
    return absl::UnavailableError("this worker has opened a newer stream");
  }
  if (worker != nullptr && worker->connection.has_value()) {
    effects_.closes.push_back(
        {worker->connection->peer,
         returns
             ? absl::UnavailableError("this worker has opened a newer stream")
             : absl::AbortedError(absl::StrCat("another worker has taken the name `", name, "`"))});
    Disconnect(*worker);
  }
  if (!returns) {
    if (worker != nullptr) Remove(*worker, /*said_goodbye=*/false);
    worker = &Add(name_space, name,
                  hello.incarnation() == 0 ? context_.journal.NewId() : hello.incarnation(), host);
    if (!host.has_value()) notices_.push_back(Notice::WorkerJoined(name_space, name));
  }

  TakeOffer(hello, *worker);
  if (adopts && worker->grace != FromProto(capabilities.adoption_grace())) {
    worker->grace = FromProto(capabilities.adoption_grace());
    Save(*worker);
  }
  worker->grace_timer.Cancel();
  // Nothing is sent before the row is durable, or a restart would not wait for this worker.
  worker->connection.emplace(Worker::Connection{
      peer, context_.now,
      WorkerOutbox(context_.journal.latest(), capabilities.shared_cache(), adopts)});
  streams_.at(peer).worker = worker;
  scheduler_.AddWorker(*worker);
  attempts_.Reconcile(*worker, hello);
  StopAwaiting(*worker);
  return absl::OkStatus();
}

Worker& Roster::Add(const std::string& name_space, const std::string& name, uint64_t incarnation,
                    std::optional<TaskKey> host) {
  Worker& worker = workers_.Add(name_space, name);
  worker.incarnation = incarnation;
  worker.host = host;
  worker.pin_key = PinKeyOf(name_space, worker.ref());
  worker.join_time = context_.now;
  if (host.has_value()) pin_table_.Open(worker.pin_key, name_space, worker.ref());
  return worker;
}

void Roster::Save(Worker& worker) {
  records::Record record;
  records::Worker& stored = *record.mutable_worker();
  stored.set_name_space(worker.name_space);
  stored.set_name(worker.name);
  stored.set_incarnation(worker.incarnation);
  stored.set_grace_micros(absl::ToInt64Microseconds(worker.grace.value_or(absl::ZeroDuration())));
  if (worker.host.has_value()) worker.host->CopyTo(*stored.mutable_host());
  if (worker.row == 0) worker.row = context_.journal.NewId();
  context_.journal.Put(worker.row, /*owner=*/0, record);
}

void Roster::OnWritable(PeerId peer) {
  const auto stream = streams_.find(peer);
  if (stream == streams_.end() || stream->second.worker == nullptr) return;
  stream->second.worker->connection->outbox.OnWritable();
  workers_.Stir(*stream->second.worker);
}

void Roster::OnCommitted() {
  workers_.stirred().merge(waiting_for_commit_);
  waiting_for_commit_.clear();
}

void Roster::Close(PeerId peer, absl::Status status) {
  effects_.closes.push_back({peer, std::move(status)});
  OnClosed(peer);
}

void Roster::OnClosed(PeerId peer) {
  const auto stream = streams_.extract(peer);
  if (stream.empty() || stream.mapped().worker == nullptr) return;
  Worker& worker = *stream.mapped().worker;
  if (!worker.grace.has_value()) return Remove(worker, /*said_goodbye=*/false);
  Disconnect(worker);
  StartGrace(worker);
}

void Roster::Disconnect(Worker& worker) {
  if (!worker.connection.has_value()) return;
  streams_.erase(worker.connection->peer);
  attempts_.ReturnUnsent(worker);
  worker.connection.reset();
  worker.retraction_timer.Cancel();
  scheduler_.RemoveWorker(worker);
}

void Roster::StartGrace(Worker& worker) {
  worker.grace_timer =
      context_.timers.At(context_.now + worker.grace.value_or(absl::ZeroDuration()),
                         [this, &worker] { Remove(worker, /*said_goodbye=*/false); });
}

void Roster::Remove(Worker& worker, bool said_goodbye) {
  Disconnect(worker);
  attempts_.WriteOff(worker, said_goodbye);
  if (worker.row != 0) context_.journal.Erase(worker.row);
  StopAwaiting(worker);
  if (worker.host.has_value()) {
    FailHost(worker);
  } else {
    notices_.push_back(Notice::WorkerLeft(worker.name_space, worker.name));
  }
  pin_table_.Touch(worker.pin_key);
  workers_.Erase(worker);
}

// The host's result is the record that the worker has come and gone, and must not come again.
void Roster::FailHost(const Worker& worker) {
  const TaskHandle host = groups_.Find(worker.name_space, worker.host.value_or(TaskKey()));
  if (!host || host->finished()) return;
  const std::string message = absl::StrCat("the worker `", worker.name, "` in it was lost");
  lifecycle_.Abandon(host);
  lifecycle_.Finish(host, {.reason = v1::FAILURE_REASON_WORKER_LOST, .message = message});
}

void Roster::Evict(Worker& worker) {
  if (worker.connection.has_value()) {
    effects_.closes.push_back({worker.connection->peer, HostHasEnded()});
  }
  Remove(worker, /*said_goodbye=*/false);
}

absl::Status Roster::Drain(const std::string& name_space, const std::string& name) {
  Worker* worker = workers_.Find(name_space, name);
  if (worker == nullptr)
    return absl::NotFoundError(absl::StrCat("there is no worker `", name, "`"));
  if (!worker->connection.has_value()) {
    return absl::FailedPreconditionError(absl::StrCat("worker `", name, "` is not connected"));
  }
  worker->connection->draining = true;
  worker->connection->outbox.Open(0).set_drain(true);
  workers_.Stir(*worker);
  return absl::OkStatus();
}

Worker& Roster::Restore(RowId row, const records::Worker& record) {
  Worker& worker = Add(record.name_space(), record.name(), record.incarnation(), HostOf(record));
  worker.row = row;
  worker.grace = absl::Microseconds(context_.options.had_workers ? record.grace_micros() : 0);
  worker.awaited = true;
  // A hosted worker has no task that another could get.
  if (!worker.host.has_value()) {
    ++vigils_[worker.name_space].workers;
    scheduler_.SetAttemptsKnown(worker.name_space, false);
  }
  StartGrace(worker);
  return worker;
}

void Roster::AdmitWhenWorkersAreBack(const std::string& name_space, TaskKey first_task) {
  const auto vigil = vigils_.find(name_space);
  if (vigil == vigils_.end()) return lifecycle_.Admit(first_task);
  vigil->second.chunks.push_back(first_task);
}

void Roster::StopAwaiting(Worker& worker) {
  if (!std::exchange(worker.awaited, false) || worker.host.has_value() ||
      --vigils_.at(worker.name_space).workers > 0) {
    return;
  }
  scheduler_.SetAttemptsKnown(worker.name_space, true);
  const auto vigil = vigils_.extract(worker.name_space);
  for (const TaskKey first_task : vigil.mapped().chunks) lifecycle_.Admit(first_task);
}

size_t Roster::awaited_workers(const std::string& name_space) const {
  const auto vigil = vigils_.find(name_space);
  return vigil == vigils_.end() ? 0 : vigil->second.workers;
}

// Dispatch is not stored, so only its worker knows whether a recovered task was sent.
bool Roster::MayBeHeld(const TaskHandle& task) const {
  if (task->state == Task::State::kRunning) return true;
  if (task->finished() || !task.chunk->gate_open() ||
      !context_.journal.PredatesStart(task.chunk->row)) {
    return false;
  }
  const std::string& name_space = task.group->record.name_space();
  if (!task.spec().pinned()) return vigils_.contains(name_space);
  const Worker* worker = workers_.Find(name_space, task.spec().pin.name());
  return worker != nullptr && worker->awaited;
}

void Roster::Send(Worker& worker) {
  if (!worker.connection.has_value()) return;
  Worker::Connection& connection = *worker.connection;
  if (auto message = connection.outbox.Take(context_.journal, /*prompt=*/connection.draining)) {
    attempts_.OnSent(worker, **message);
    effects_.to_workers.push_back({connection.peer, *std::move(message)});
  }
  if (connection.outbox.waits_for(context_.journal)) waiting_for_commit_.insert(worker.number);
}

}  // namespace towline::core
