#ifndef TOWLINE_CLIENT_INTERNAL_BATCH_H_
#define TOWLINE_CLIENT_INTERNAL_BATCH_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "client/internal/submitter.h"
#include "common/limits.h"
#include "common/pack.h"

namespace towline::client_internal {

// One Submit call.
class Batch final : public Carrier, public std::enable_shared_from_this<Batch> {
 public:
  Batch(Submitter& submitter, const Submission& first);

  bool Suits(const Submission& next) const;
  void Add(const Submission& submission);
  void Withdraw(size_t position) override;
  void MoveTo(uint64_t place);

  // For a batch that was refused with `refusal`, and is on its way again: takes out the tasks that
  // depend on one that its lane does not have.
  void DropLooseEdges(const absl::Status& refusal);

  v1::SubmitRequest& request() { return *message().mutable_submit(); }
  const Recipe& recipe() const { return recipe_; }
  size_t count() const { return count_; }
  uint64_t input_bytes() const { return input_bytes_; }
  bool wants_results() const { return wants_results_; }
  size_t memory_bytes() const {
    return kBatchOverheadBytes + encoded_bytes_ + (count_ - packed_) * kInputOverheadBytes;
  }

  std::shared_ptr<Lane> lane;
  std::list<Batch*>::iterator entry;  // In the lane's `unanswered`.
  uint64_t first_place = 0;
  std::shared_ptr<Promises> promises;  // Null for a Map.

 private:
  bool growing() const override;
  size_t batch_bytes() const {
    return encoded_bytes_ + packed_ * kPackedItemBytes + (count_ - packed_) * kBatchItemBytes;
  }

  void AddInput(Input&& input);
  void RemoveInput(int position);
  void WriteEdges();
  size_t OnSend() override;
  bool OnReply(v1::Reply& reply, const Envelope& envelope) override;
  void OnError(absl::Status status) override;

  Submitter& submitter_;
  const Recipe recipe_;
  const uint64_t company_;
  const bool keyed_;
  const bool wants_results_;
  size_t count_ = 0;
  size_t packed_ = 0;
  size_t encoded_bytes_;
  uint64_t input_bytes_ = 0;
  std::vector<BlobLease> blobs_;
  std::vector<std::vector<Slot>> edges_;  // For each task, up to the last that has any.
};

}  // namespace towline::client_internal

#endif  // TOWLINE_CLIENT_INTERNAL_BATCH_H_
