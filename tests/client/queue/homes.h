// A fixture that runs each test twice: on queues in memory, and on a real coordinator's.

#ifndef TOWLINE_TESTS_CLIENT_QUEUE_HOMES_H_
#define TOWLINE_TESTS_CLIENT_QUEUE_HOMES_H_

#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/queue/queue.h"
#include "client/queue/remote.h"
#include "tests/client/cluster.h"

namespace towline::testing {

using Ints = std::vector<int64_t>;

enum class Home : uint8_t { kMemory, kCoordinator };

class HomeTest : public ::testing::TestWithParam<Home> {
 protected:
  Queue Open(const std::string& name, const QueueOptions& options = {}) {
    if (GetParam() == Home::kMemory) return Queue::InMemory(name, options);
    if (!client_.has_value()) client_ = cluster_.emplace().Connect();
    return OpenQueue(*client_, name, options).value();
  }

 private:
  std::optional<Cluster> cluster_;
  std::optional<Client> client_;
};

#define TOWLINE_TEST_IN_BOTH_HOMES(suite)                            \
  INSTANTIATE_TEST_SUITE_P(                                          \
      , suite, ::testing::Values(Home::kMemory, Home::kCoordinator), \
      [](const auto& test) { return test.param == Home::kMemory ? "Memory" : "Coordinator"; })

inline v1::QueueInfo InfoOf(const Queue& queue) { return queue.Info().value(); }

inline void Fill(const Queue& queue, const Ints& values) {
  EXPECT_OK(queue.PutBatch({values.begin(), values.end()}));
}

inline Ints ValuesOf(const std::vector<Item>& items) {
  Ints values;
  for (const Item& item : items) values.push_back(item.As<int64_t>().value_or(-1));
  return values;
}

// Gets and acknowledges items until the end.
inline std::vector<Item> DrainItems(const Queue& queue) {
  Consumer consumer = queue.NewConsumer();
  std::vector<Item> all;
  while (true) {
    const std::vector<Item> items = consumer.GetBatch(1000).value();
    if (items.empty()) return all;
    all.insert(all.end(), items.begin(), items.end());
    EXPECT_OK(consumer.Ack(items));
  }
}

inline Ints Drain(const Queue& queue) { return ValuesOf(DrainItems(queue)); }

inline Ints CloseAndDrain(const Queue& queue) {
  EXPECT_OK(queue.Close());
  return Drain(queue);
}

inline bool EventuallyBlocksAPut(const Queue& queue) {
  return Eventually([&] { return InfoOf(queue).blocked_puts() > 0; });
}

template <typename Function>
auto InBackground(Function function) {
  return std::async(std::launch::async, std::move(function));
}

}  // namespace towline::testing

#endif  // TOWLINE_TESTS_CLIENT_QUEUE_HOMES_H_
