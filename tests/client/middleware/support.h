#ifndef TOWLINE_TESTS_CLIENT_MIDDLEWARE_SUPPORT_H_
#define TOWLINE_TESTS_CLIENT_MIDDLEWARE_SUPPORT_H_

#include <condition_variable>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "client/middleware/chain.h"
#include "tests/support/status_matchers.h"

namespace towline::middleware {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;
using Code = absl::StatusCode;
using testing::FailsWith;

// A latch that ThreadSanitizer sees through, unlike Abseil's. It opens at the count-th Open.
class Gate {
 public:
  explicit Gate(int count = 1) : count_(count) {}

  void Open() {
    const std::scoped_lock lock(mutex_);
    --count_;
    opened_.notify_all();
  }

  void Pass() {
    std::unique_lock lock(mutex_);
    opened_.wait(lock, [this] { return count_ <= 0; });
  }

  // For parties that must all be there at once.
  void Meet() {
    Open();
    Pass();
  }

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  int count_;
};

// The tests write what happens to the context's list "log".
template <typename T>
void Append(Context& context, T item) {
  EXPECT_OK(context.Update<std::vector<T>>("log", [&](auto& log) { log.push_back(item); }));
}

inline void Log(Context& context, std::string text) { Append(context, std::move(text)); }

template <typename T = std::string>
std::vector<T> LogOf(Chain& chain) {
  return chain.context().Get<std::vector<T>>("log").value_or(std::vector<T>());
}

inline Middleware Logs(std::string text) {
  return [text = std::move(text)](Context& context) { Log(context, text); };
}

// Logs "name(" in its front, and ")name" in its back.
inline Middleware Brackets(std::string name) {
  return [name = std::move(name)](Context& context) -> Halves {
    Log(context, name + "(");
    co_yield {};
    Log(context, ")" + name);
  };
}

inline absl::Status Fails(Context& /*context*/) { return absl::DataLossError("broken"); }

// Waits for an event that nobody emits.
inline Middleware WaitsForEver(Chain& chain) {
  return [&chain](Context&) { return chain.WaitFor("never").status(); };
}

}  // namespace towline::middleware

#endif  // TOWLINE_TESTS_CLIENT_MIDDLEWARE_SUPPORT_H_
