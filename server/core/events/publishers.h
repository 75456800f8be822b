#ifndef TOWLINE_SERVER_CORE_EVENTS_PUBLISHERS_H_
#define TOWLINE_SERVER_CORE_EVENTS_PUBLISHERS_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/numeric/int128.h"
#include "absl/time/time.h"
#include "server/core/base/context.h"

namespace towline::core {

// Remembers how far each publisher has come on each topic, so that a repeat adds nothing. A mark
// outlives its events and even its topic, and goes ten minutes after it last moved.
class Publishers {
 public:
  using Key = absl::uint128;

  // Of a publisher's latest event.
  struct Mark {
    uint64_t sequence = 0;
    uint64_t number = 0;
    uint64_t position = 0;
  };

  explicit Publishers(Context& context) : context_(context) {}

  static Key KeyOf(const std::string& name_space, const v1::PublishRequest& request);

  size_t size() const { return entries_.size(); }

  // Null if there is none.
  const Mark* Find(Key key) const;

  void Advance(Key key, const Mark& mark, bool durable);

  // Puts all durable marks that have moved into one row. Call it before each transaction is cut.
  void Write();

  void Restore(RowId row, const records::Marks& record);

 private:
  struct Entry {
    Mark mark;
    absl::Time time;
    RowId row = 0;
    bool unwritten = false;
    Timers::Handle expiry;
  };

  Entry& Set(Key key, const Mark& mark);
  void Expire(Key key);
  void MoveTo(RowId row, Entry& entry);

  Context& context_;
  absl::node_hash_map<Key, Entry> entries_;
  absl::flat_hash_map<RowId, size_t> entries_of_row_;  // A row goes with its last current mark.
  std::vector<Key> unwritten_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_EVENTS_PUBLISHERS_H_
