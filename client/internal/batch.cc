#include "client/internal/batch.h"

#include <glog/logging.h>

#include <utility>

#include "common/text.h"

namespace towline::client_internal {
namespace {

// What an edge counts towards the size of its batch.
constexpr size_t kEdgeBytes = sizeof(Slot);

}  // namespace

Batch::Batch(Submitter& submitter, const Submission& first)
    : submitter_(submitter),
      recipe_(first.recipe),
      company_(first.company),
      keyed_(first.key != nullptr),
      wants_results_(first.wants_result),
      encoded_bytes_(recipe_.header.size()) {
  CHECK(request().ParseFromString(recipe_.header));
  if (first.index.has_value()) request().set_first_index(*first.index);
}

bool Batch::Suits(const Submission& next) const {
  return (growing() || next.whole) && company_ == next.company && keyed_ == (next.key != nullptr) &&
         wants_results_ == next.wants_result &&
         (lane->for_map || recipe_ == next.recipe);  // A Map has one recipe.
}

void Batch::Add(const Submission& submission) {
  if (submission.seal) request().set_seal(true);
  if (submission.input == nullptr) return;
  encoded_bytes_ += submission.input->size_bytes() + submission.edges.size() * kEdgeBytes;
  input_bytes_ += submission.input->weight_bytes();
  if (!submission.edges.empty()) {
    edges_.resize(count_);
    edges_.push_back(submission.edges);
    for (const Slot& edge : submission.edges) edge.promises->NoteEdge();
  }
  AddInput(std::move(*submission.input));
  if (keyed_) {
    encoded_bytes_ += submission.key->size();
    request().add_keys(*submission.key);
  }
}

void Batch::Withdraw(size_t position) {
  const size_t bytes_before = memory_bytes();
  RemoveInput(static_cast<int>(position));
  submitter_.OnWithdrawn(*this, bytes_before - memory_bytes());
}

void Batch::MoveTo(uint64_t place) {
  first_place = place;
  if (promises != nullptr) promises->SetPlace(lane->id, place);
}

void Batch::DropLooseEdges(const absl::Status& refusal) {
  for (size_t slot = 0, position = 0; position < edges_.size() && is_open(); ++slot) {
    if (promises->withdrawn(slot)) continue;
    absl::Status cause;
    for (const auto& [target, number] : edges_[position]) {
      cause.Update(target->Rejection(number));
      if (target->lane_id() != lane->id) cause.Update(refusal);
    }
    if (cause.ok()) {
      ++position;
    } else {
      CHECK(promises->Withdraw(slot, DependencyNotAccepted(cause)));
    }
  }
}

bool Batch::growing() const {
  return lane->newest == this && batch_bytes() - recipe_.header.size() < kBatchBytes;
}

void Batch::AddInput(Input&& input) {
  // The packed inputs come first.
  if (packed_ == count_++ && input.is_plain() && input.plain_bytes().size() <= kMaxPackedBytes &&
      TakeType(input.plain_type(), *request().mutable_packed_inputs())) {
    ++packed_;
    AddToPack(input.plain_bytes(), *request().mutable_packed_inputs());
  } else if (BlobLease blob = std::move(input).MoveTo(*request().add_inputs())) {
    blobs_.push_back(std::move(blob));
  }
}

void Batch::RemoveInput(int position) {
  --count_;
  if (std::cmp_less(position, edges_.size())) edges_.erase(edges_.begin() + position);
  if (request().workers_size() > 1) request().mutable_workers()->DeleteSubrange(position, 1);
  const int packed = static_cast<int>(packed_);
  if (position >= packed) {
    // Its bytes stay counted until the batch ends.
    return request().mutable_inputs()->DeleteSubrange(position - packed, 1);
  }
  --packed_;
  encoded_bytes_ -= request().packed_inputs().sizes(position);
  EraseFromPack(position, 1, *request().mutable_packed_inputs());
}

// A task's place can change until its batch is sent, and a dependency's batch is sent first.
void Batch::WriteEdges() {
  request().clear_edges();
  if (edges_.empty()) return;
  edges_.resize(count_);
  v1::Edges& out = *request().mutable_edges();
  for (const std::vector<Slot>& of_task : edges_) {
    out.add_counts(of_task.size());
    for (const auto& [target, number] : of_task) out.add_indices(target->PlaceOf(number));
  }
}

size_t Batch::OnSend() {
  if (transmissions() == 0) WriteEdges();
  lane->reach = Reach::kSent;
  // A repeat must not make a new group where the one that it may have reached is gone.
  lane->WriteAddress(lane->pinned || transmissions() > 0, *request().mutable_group());
  if (lane->first_index.has_value()) request().set_first_index(*lane->first_index + first_place);
  if (!keyed_ && !request().has_first_index() && request().request_id().empty()) {
    request().set_request_id(RandomId());
  }
  return batch_bytes();
}

bool Batch::OnReply(v1::Reply& reply, const Envelope& /*envelope*/) {
  const size_t indices = reply.submit().indices_size();
  if (reply.has_submit() && indices == (keyed_ ? count_ : 0)) {
    submitter_.OnAccepted(*this, reply.submit());
  } else {
    OnError(absl::InternalError("the coordinator's answer does not match the Submit"));
  }
  return true;
}

// Enqueue and an anonymous Map tell the outcome of all their batches together.
void Batch::OnError(absl::Status status) {
  if (wants_results_ || (lane->for_map && lane->group.kind() != GroupRef::Kind::kAnonymous)) {
    const bool named = keyed_ || request().has_first_index();
    status = WithOutcome(status, reach(), HowToRepeatTasks(lane->group, named));
  }
  submitter_.OnRefused(shared_from_this(), status);
}

}  // namespace towline::client_internal
