#ifndef TOWLINE_COMMON_BOXED_H_
#define TOWLINE_COMMON_BOXED_H_

#include <memory>

#include "common/limits.h"
#include "google/protobuf/arena.h"

namespace towline {

// A protobuf message on an arena of its own, so that a batch of thousands of small messages costs a
// few allocations. Movable; a moved-from box must not be used.
//
// Protobuf copies when a whole message is moved between arenas. To avoid that, move its strings.
template <typename Message>
class Boxed {
 public:
  Boxed()
      : arena_(std::make_unique<google::protobuf::Arena>(ArenaOptions())),
        message_(Message::default_instance().New(arena_.get())) {}

  Message& operator*() const { return *message_; }
  Message* operator->() const { return message_; }

 private:
  static google::protobuf::ArenaOptions ArenaOptions() {
    google::protobuf::ArenaOptions options;
    options.start_block_size = kKiB;
    options.max_block_size = 60 * kKiB;  // Below the size at which malloc turns to mmap.
    return options;
  }

  std::unique_ptr<google::protobuf::Arena> arena_;
  Message* message_;
};

}  // namespace towline

#endif  // TOWLINE_COMMON_BOXED_H_
