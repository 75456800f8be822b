#include "server/core/queues/producers.h"

#include <algorithm>
#include <utility>

#include "server/core/base/hash.h"

namespace towline::core {
namespace {

// See PutRequest.first_sequence.
constexpr absl::Duration kProducerMemory = absl::Minutes(10);
constexpr size_t kLatestProducers = 64;

}  // namespace

ProducerKey Producers::KeyOf(const v1::PutRequest& put) {
  return put.has_task() ? KeyOf(TaskKey::Of(put.task())) : WideHash(put.producer(), 0);
}

ProducerKey Producers::KeyOf(TaskKey task) { return absl::MakeUint128(task.group, task.index); }

int Producers::CountRepeats(const Queue& queue, const v1::PutRequest& put) {
  if (put.first_sequence() == 0) return 0;
  const auto found = queue.producers.find(KeyOf(put));
  if (found == queue.producers.end() || found->second.sequence < put.first_sequence()) return 0;
  return static_cast<int>(
      std::min<uint64_t>(found->second.sequence - put.first_sequence() + 1, put.items_size()));
}

void Producers::Advance(Queue& queue, const v1::PutRequest& put) {
  const ProducerKey key = KeyOf(put);
  Set(queue, key, put.has_task(), put.first_sequence() + put.items_size() - 1);
  if (queue.durable()) queue.changed_producers.insert(key);
}

Producer& Producers::Set(Queue& queue, ProducerKey key, bool is_task, uint64_t sequence) {
  const auto [entry, is_new] = queue.producers.try_emplace(key);
  if (is_new) ++size_;
  Producer& producer = entry->second;
  producer.sequence = sequence;
  producer.time = context_.now;
  if (is_task) return producer;

  queue.producers_by_turn.erase(std::exchange(producer.turn, ++turns_));
  queue.producers_by_turn[producer.turn] = key;
  if (queue.producers_by_turn.size() > kLatestProducers && !queue.producer_expiry.pending()) {
    queue.producer_expiry =
        context_.timers.At(context_.now + kProducerMemory, [this, &queue] { Trim(queue); });
  }
  return producer;
}

void Producers::Trim(Queue& queue) {
  while (queue.producers_by_turn.size() > kLatestProducers) {
    const ProducerKey oldest = queue.producers_by_turn.begin()->second;
    const absl::Time end = queue.producers.at(oldest).time + kProducerMemory;
    if (end > context_.now) {
      queue.producer_expiry = context_.timers.At(end, [this, &queue] { Trim(queue); });
      return;
    }
    Forget(queue, oldest);
  }
}

void Producers::Forget(Queue& queue, ProducerKey key) {
  const auto entry = queue.producers.extract(key);
  if (entry.empty()) return;
  --size_;
  queue.producers_by_turn.erase(entry.mapped().turn);
  queue.changed_producers.erase(key);
  if (entry.mapped().row != 0) context_.journal.Erase(entry.mapped().row);
}

void Producers::ForgetAll(Queue& queue) {
  while (!queue.producers.empty()) Forget(queue, queue.producers.begin()->first);
}

void Producers::Write(Queue& queue) {
  for (const ProducerKey key : std::exchange(queue.changed_producers, {})) {
    Producer& producer = queue.producers.at(key);
    records::Record record;
    records::Producer& stored = *record.mutable_producer();
    stored.set_key_high(absl::Uint128High64(key));
    stored.set_key_low(absl::Uint128Low64(key));
    stored.set_is_task(producer.turn == 0);
    stored.set_sequence(producer.sequence);
    // A new row each time, so that the order of rows is that of the producers' last items.
    if (producer.row != 0) context_.journal.Erase(producer.row);
    producer.row = context_.journal.NewId();
    context_.journal.Put(producer.row, queue.id, record);
  }
}

void Producers::Restore(Queue& queue, RowId row, const records::Producer& record) {
  const ProducerKey key = absl::MakeUint128(record.key_high(), record.key_low());
  Set(queue, key, record.is_task(), record.sequence()).row = row;
}

}  // namespace towline::core
