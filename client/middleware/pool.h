#ifndef TOWLINE_CLIENT_MIDDLEWARE_POOL_H_
#define TOWLINE_CLIENT_MIDDLEWARE_POOL_H_

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <future>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

namespace towline::middleware::internal {

// The threads of an async chain. Jobs start in the order in which they were added, so a job may
// wait for an earlier one. Thread-safe. Destroying it waits for all jobs.
class Pool {
 public:
  explicit Pool(size_t size) {
    threads_.reserve(size);
    for (size_t i = 0; i < size; ++i) {
      threads_.emplace_back([this](const std::stop_token& stop) { Work(stop); });
    }
  }

  template <typename Function>
  void Add(Function function) {
    const std::scoped_lock lock(mutex_);
    jobs_.emplace_back(std::move(function));
    ++unfinished_;
    added_.notify_one();
  }

  // Waits until no job is left, or `stop` fires.
  void Wait(const std::stop_token& stop = {}) {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, stop, [this] { return unfinished_ == 0; });
  }

 private:
  using Job = std::packaged_task<void()>;  // Unlike std::function, it can own what only moves.

  void Work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (added_.wait(lock, stop, [this] { return !jobs_.empty(); })) {
      Job job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      std::exchange(job, Job())();
      lock.lock();
      if (--unfinished_ == 0) idle_.notify_all();
    }
  }

  std::mutex mutex_;  // Guards `jobs_` and `unfinished_`.
  std::condition_variable_any added_;
  std::condition_variable_any idle_;
  std::deque<Job> jobs_;
  size_t unfinished_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace towline::middleware::internal

#endif  // TOWLINE_CLIENT_MIDDLEWARE_POOL_H_
