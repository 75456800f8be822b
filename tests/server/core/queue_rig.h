#ifndef TOWLINE_TESTS_SERVER_CORE_QUEUE_RIG_H_
#define TOWLINE_TESTS_SERVER_CORE_QUEUE_RIG_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/server/core/rig.h"

namespace towline::testing {

inline constexpr char kNoWait[] = " wait {} ";

// A core with the calls of queues. Each item is one character, and a failure shows as "!".
class QueueRig : public CoreRig {
 protected:
  // `fields` are further ones of the request, here and below.
  void Open(const std::string& queue, const std::string& options = "") {
    ASSERT_OK_AND_ASSIGN(const v1::Reply reply,
                         Call("open_queue { queue: '" + queue + "' options { " + options + " } }"));
    first_[queue] = reply.open_queue().queue().id();
  }

  static std::string PutOf(const std::string& queue, const std::string& items,
                           const std::string& fields = "") {
    std::string text = "{ queue: '" + queue + "' " + fields;
    for (const char item : items) text += std::string(" items { data: '") + item + "' }";
    return text + " }";
  }

  uint64_t Put(const std::string& queue, const std::string& items, const std::string& fields = "") {
    return Send("put " + PutOf(queue, items, fields));
  }

  // `place` counts the items that were ever put into the queue.
  std::string Range(const std::string& queue, int place, int count) {
    return absl::StrCat("{ first: ", first_[queue] + place, " count: ", count, " }");
  }

  static std::string Who(const std::string& name, int incarnation = 1) {
    return absl::StrCat(" consumer { name: '", name, "' incarnation: ", incarnation, " } ");
  }

  uint64_t Ask(const std::string& queue, const std::string& fields) {
    return Send("get { queue: '" + queue + "' max_items: 100 " + fields + " }");
  }

  std::string ItemsOf(uint64_t call) {
    if (replies_[call].empty()) return "(waits)";
    std::string items;
    for (const v1::ItemBatch& batch : replies_[call][0].get().batches()) {
      if (batch.has_failure()) items += "!";
      for (const v1::Packet& item : batch.items()) items += item.data();
    }
    return items;
  }

  std::string Get(const std::string& queue, const std::string& who = "") {
    return ItemsOf(Ask(queue, who + kNoWait));
  }

  void Ack(const std::string& queue, int place, int count) {
    EXPECT_OK(Call("ack { queue: '" + queue + "' items " + Range(queue, place, count) + " }"));
  }

  uint64_t Hold(const std::string& queue, const std::string& fields) {
    return Send("hold { queue: '" + queue + "' " + fields + " }");
  }

  void Close(const std::string& queue, const std::string& fields = "") {
    EXPECT_OK(Call("close_queue { queue: '" + queue + "' " + fields + " }"));
  }

  v1::QueueInfo Describe(const std::string& queue) {
    return Call("get_queue { queue: '" + queue + "' }").value_or(v1::Reply()).get_queue().queue();
  }

  bool Answered(uint64_t call) { return !replies_[call].empty(); }
  void Lapse() { Advance(absl::Seconds(30)); }

  std::map<std::string, uint64_t> first_;
};

}  // namespace towline::testing

#endif  // TOWLINE_TESTS_SERVER_CORE_QUEUE_RIG_H_
