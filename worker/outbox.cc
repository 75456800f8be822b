#include "worker/outbox.h"

#include <algorithm>
#include <utility>

namespace towline::internal {

v1::Outcome& Outbox::AddOutcome(const Claim& claim, size_t payload_bytes) {
  const size_t bytes = payload_bytes + kBatchItemBytes;
  if (sent_chunks_ == chunks_.size() || chunks_.back().bytes + bytes > kBatchBytes) {
    chunks_.push_back({.message = std::make_shared<Boxed<v1::WorkRequest>>()});
  }
  Chunk& chunk = chunks_.back();
  chunk.claims.push_back(claim);
  chunk.bytes += bytes;
  kept_bytes_ += bytes;
  ++kept_outcomes_;

  v1::Outcome& outcome = *(*chunk.message)->add_outcomes();
  outcome.set_attempt_id(claim.attempt_id);
  return outcome;
}

void Outbox::SetParked(uint64_t attempt_id, bool parked) {
  if (parking_.erase(attempt_id) == 0) parking_.emplace(attempt_id, parked);
}

Outbox::Message Outbox::Next() {
  Message message = sent_chunks_ < chunks_.size() ? chunks_[sent_chunks_++].message
                                                  : std::make_shared<Boxed<v1::WorkRequest>>();
  v1::WorkRequest& request = **message;
  for (const auto& [attempt_id, parked] : parking_) {
    (parked ? request.mutable_parked() : request.mutable_resumed())->Add(attempt_id);
  }
  parking_.clear();
  request.mutable_returned()->Add(returned_.begin(), returned_.end());
  returned_.clear();
  return message;
}

std::vector<Outbox::Message> Outbox::Acknowledge(uint64_t count) {
  std::vector<Message> unneeded;
  while (sent_chunks_ > 0 && count >= forgotten_ + chunks_.front().claims.size()) {
    Chunk& chunk = chunks_.front();
    forgotten_ += chunk.claims.size();
    kept_outcomes_ -= chunk.claims.size();
    kept_bytes_ -= chunk.bytes;
    unneeded.push_back(std::move(chunk.message));
    chunks_.pop_front();
    --sent_chunks_;
  }
  // What was never sent cannot be acknowledged, whatever the peer says.
  acknowledged_ = sent_chunks_ == 0 ? forgotten_ : std::max(acknowledged_, count);
  return unneeded;
}

void Outbox::Rewind() {
  if (const auto known = static_cast<int>(acknowledged_ - forgotten_); known > 0) {
    Chunk& chunk = chunks_.front();
    (*chunk.message)->mutable_outcomes()->DeleteSubrange(0, known);
    chunk.claims.erase(chunk.claims.begin(), chunk.claims.begin() + known);
    kept_outcomes_ -= known;
  }
  for (size_t i = 0; i < sent_chunks_; ++i) {
    v1::WorkRequest& request = **chunks_[i].message;
    request.clear_parked();
    request.clear_resumed();
    request.clear_returned();
  }
  sent_chunks_ = 0;
  acknowledged_ = 0;
  forgotten_ = 0;
  returned_.clear();
  parking_.clear();
}

void Outbox::AddClaims(v1::Hello& hello) const {
  for (const Chunk& chunk : chunks_) {
    for (const Claim& claim : chunk.claims) claim.AddTo(hello);
  }
}

}  // namespace towline::internal
