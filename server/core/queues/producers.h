#ifndef TOWLINE_SERVER_CORE_QUEUES_PRODUCERS_H_
#define TOWLINE_SERVER_CORE_QUEUES_PRODUCERS_H_

#include <cstddef>
#include <cstdint>

#include "server/core/base/context.h"
#include "server/core/queues/queue.h"
#include "server/core/tasks/group.h"

namespace towline::core {

// Remembers how far each producer has come in each queue, so that a repeat adds nothing. A mark is
// a row of its queue, so it goes with the queue at the latest.
class Producers {
 public:
  explicit Producers(Context& context) : context_(context) {}

  static ProducerKey KeyOf(const v1::PutRequest& put);
  static ProducerKey KeyOf(TaskKey task);

  // In all queues.
  size_t size() const { return size_; }

  // How many of a Put's items, from the first, the queue has accepted before.
  static int CountRepeats(const Queue& queue, const v1::PutRequest& put);

  // Notes that the items of a Put with a sequence are accepted. The caller has the queue written.
  void Advance(Queue& queue, const v1::PutRequest& put);

  void Forget(Queue& queue, ProducerKey key);
  void ForgetAll(Queue& queue);

  // Puts the marks that have moved.
  void Write(Queue& queue);

  void Restore(Queue& queue, RowId row, const records::Producer& record);

 private:
  Producer& Set(Queue& queue, ProducerKey key, bool is_task, uint64_t sequence);
  void Trim(Queue& queue);

  Context& context_;
  size_t size_ = 0;
  uint64_t turns_ = 0;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_QUEUES_PRODUCERS_H_
