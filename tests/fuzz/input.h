#ifndef TOWLINE_TESTS_FUZZ_INPUT_H_
#define TOWLINE_TESTS_FUZZ_INPUT_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <initializer_list>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "towline/v1/coordinator.pb.h"
#include "towline/v1/worker.pb.h"

namespace towline::fuzz {

// Turns a fuzzer's bytes into choices and messages. Most messages are valid and refer to what the
// core has told of, so that few bytes reach deep states. Past the end every byte is 0, which is
// always the plain choice.
class Input {
 public:
  // `bytes` must outlive this.
  explicit Input(absl::string_view bytes) : bytes_(bytes) {}

  bool empty() const { return bytes_.empty(); }

  // Needs `limit` from 1 to 256.
  uint32_t Below(size_t limit);
  bool OneIn(uint32_t odds) { return Below(odds) == odds - 1; }

  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

  absl::Duration Duration();
  v1::BlobRef Blob();
  v1::Call Call();
  v1::WorkRequest WorkRequest(bool first);

  // Take note of ids, to use them in later messages.
  void Learn(const v1::WorkResponse& response);
  void Learn(const v1::SessionResponse& response);

 private:
  // Small, or now and then at the edge of a type.
  uint64_t Number(uint32_t usual_limit);
  std::string Name(absl::string_view prefix);
  void FillDuration(google::protobuf::Duration& duration);

  template <typename T>
  T Recent(const std::deque<T>& known) {
    return known.empty() ? T() : known[Below(known.size())];
  }

  v1::TaskRef TaskRef();
  v1::TaskRef Host();
  v1::GroupRef GroupRef();
  v1::Packet Packet();
  v1::TaskOptions TaskOptions();
  void FillSubmit(v1::SubmitRequest& submit);
  void FillEdges(v1::SubmitRequest& submit);
  void FillWait(v1::WaitAllRequest& wait);
  void FillPublish(v1::PublishRequest& publish);
  void FillSubscribe(v1::SubscribeRequest& subscribe);
  void FillJoin(v1::JoinTeamRequest& join);
  void FillEventCall(v1::Call& call);
  v1::Consumer Consumer();
  v1::ItemRange ItemRange();
  void FillPut(v1::PutRequest& put);
  void FillAck(v1::AckRequest& ack);
  void FillOpenQueue(v1::OpenQueueRequest& open);
  void FillQueueCall(v1::Call& call);
  void FillRetry(v1::RetryRequest& retry);
  void FillHello(v1::Hello& hello);

  // Now and then changes bytes of the message's encoding, or merges raw ones into it.
  void Mutate(google::protobuf::Message& message);

  absl::string_view bytes_;
  uint64_t last_call_id_ = 0;
  v1::TaskRef host_;

  // Newest first.
  std::deque<uint64_t> group_ids_;
  std::deque<uint64_t> team_ids_;
  std::deque<uint64_t> item_numbers_;
  std::deque<v1::EventCursor> cursors_;
  std::deque<v1::Claim> claims_;
  std::deque<v1::Reply> waits_;
};

}  // namespace towline::fuzz

#endif  // TOWLINE_TESTS_FUZZ_INPUT_H_
