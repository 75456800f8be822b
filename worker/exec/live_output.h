// Publishing the output of commands while they run. OutputChunk in towline/v1/command.proto is the
// specification.

#ifndef TOWLINE_WORKER_EXEC_LIVE_OUTPUT_H_
#define TOWLINE_WORKER_EXEC_LIVE_OUTPUT_H_

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/client.h"
#include "common/endpoint.h"
#include "towline/v1/command.pb.h"
#include "worker/task_context.h"

namespace towline::internal {

// What the topics of a group's tasks begin with. The index follows.
inline std::string OutputTopicPrefix(uint64_t group_id) {
  return absl::StrCat("towline.group.", group_id, ".output.");
}

// The live output of one worker. Tasks only copy bytes into a bounded buffer. A thread and a
// connection of its own do the rest, and exist only once they are needed. So whatever goes wrong
// there cannot reach a task, and is not reported. Thread-safe.
class LiveOutput {
  struct Feed;

 public:
  // One run of a program. Not thread-safe.
  class Run {
   public:
    // Both must outlive the run.
    Run(LiveOutput& owner, const TaskContext& context);

    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;
    ~Run();

    void Append(v1::OutputStream stream, absl::string_view piece);

    // Call it when the program has ended. Returns CommandResult.run_id.
    uint64_t End();

    // Tells that the result of a successful task has all the output.
    void Succeed() { succeeded_ = true; }

   private:
    LiveOutput& owner_;
    const TaskContext& context_;
    const absl::Duration start_;
    std::optional<std::list<Feed>::iterator> feed_;
    bool succeeded_ = false;
  };

  explicit LiveOutput(Endpoint endpoint) : endpoint_(std::move(endpoint)) {}

  // Waits a moment for the last output of interrupted tasks to be published.
  ~LiveOutput();

 private:
  // The part of a stream that is not yet published.
  struct Pending {
    void KeepLast(size_t bytes);

    uint64_t offset = 0;
    std::string data;

    // The stream's first chunk, if `data` has skipped ahead before that was published.
    std::string opening;
  };

  struct Feed {
    enum class State : uint8_t { kRunning, kEnded, kObsolete };

    State state = State::kRunning;
    std::string topic;
    v1::OutputChunk label;  // Without stream, offset and data. No `run_id` until it is published.
    absl::Duration due;     // By MonotonicNow: when to publish first, or to delete.
    std::array<Pending, 2> pending;
  };

  struct Delivery {
    std::string topic;
    v1::OutputChunk chunk;
  };

  void Pump() ABSL_LOCKS_EXCLUDED(mutex_);
  bool AwaitRound() ABSL_LOCKS_EXCLUDED(mutex_);
  std::vector<Delivery> TakeChunks() ABSL_LOCKS_EXCLUDED(mutex_);
  std::optional<std::string> TakeObsoleteTopic() ABSL_LOCKS_EXCLUDED(mutex_);
  Client* Connect() ABSL_LOCKS_EXCLUDED(mutex_);  // Null if it cannot, or must not any more.

  const Endpoint endpoint_;

  absl::Mutex mutex_;
  std::list<Feed> feeds_ ABSL_GUARDED_BY(mutex_);
  size_t ended_feeds_ ABSL_GUARDED_BY(mutex_) = 0;
  bool has_work_ ABSL_GUARDED_BY(mutex_) = false;
  bool hurry_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::unique_ptr<Client> client_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_EXEC_LIVE_OUTPUT_H_
