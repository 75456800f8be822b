#ifndef TOWLINE_WORKER_RUNTIME_RUNTIME_H_
#define TOWLINE_WORKER_RUNTIME_RUNTIME_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/net/channel.h"
#include "common/net/link.h"
#include "towline/v1/worker.pb.h"
#include "worker/runtime/attempt.h"
#include "worker/runtime/backlog.h"
#include "worker/runtime/outbox.h"
#include "worker/worker.h"

namespace towline::internal {

// How a worker's slots are used.
struct Concurrency {
  // How many handlers run at once. Further slots are for attempts that wait for their Reply.
  uint32_t threads;

  // Whether an attempt that waits lets others run meanwhile.
  bool parks = true;
};

// A started worker. Three kinds of thread meet here, under one lock that a task takes once:
//
//   The link's thread puts what the coordinator sends into the backlog.  (runtime_link.cc)
//   Runners take tasks from it, run them, and send the outcomes.         (runtime_runners.cc)
//   The thread that calls Run watches time-outs and leads the way out.   (runtime.cc)
//
// Between brief tasks a runner does the link's reading itself. A handler with a Delegate can
// reserve tasks for its slot, which the runtime takes back when it needs them. (runtime_reserve.cc)
//
// An attempt holds a slot until it ends, and one of the Concurrency's threads until its handler
// returns, but neither while it is parked. Runners are made as needed: one for each thread in use,
// and one for each attempt that is parked or takes no slot. The runtime lives until its runners and
// attempts have ended, because a handler that never returns, or a Reply, can outlive the Worker.
// Thread-safe.
class Runtime final : public std::enable_shared_from_this<Runtime>, private Link::Peer {
 public:
  // `options` are valid, with the defaults filled in.
  Runtime(const WorkerOptions& options, Concurrency concurrency, Registry registry,
          const std::shared_ptr<Channel>& channel);

  // Connects, works, and returns what Worker::Wait does. Call it once.
  absl::Status Run() ABSL_LOCKS_EXCLUDED(mutex_);

  // As those of Worker. `deadline` is by MonotonicNow.
  absl::Status WaitUntilConnected(absl::Duration deadline) ABSL_LOCKS_EXCLUDED(mutex_);
  void Drain(absl::Duration grace) ABSL_LOCKS_EXCLUDED(mutex_);

  // After Run: destroys the handlers, unless one is still running. They own the instance, whose
  // unsent replies would otherwise keep the runtime, and so the instance, for ever.
  void DropHandlers() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // An attempt as the runtime sees it. The fields here are guarded by `mutex_`.
  struct Job final : Attempt {
    explicit Job(Runtime& owner) : Attempt(owner.services_), runtime(owner) {}

    void Park() override { runtime.Park(*this); }
    uint32_t Unpark() override { return runtime.Unpark(*this); }
    void OnResolved() override { runtime.OnResolved(*this); }
    v1::Pack Reserve(size_t least, size_t most) override {
      return runtime.Reserve(*this, least, most);
    }
    void Reclaim() override {
      const absl::MutexLock lock(&runtime.mutex_);
      runtime.Reclaim(*this);
    }
    using Attempt::delivery;

    // After a Reclaim, only this one of the slot's attempts can be running.
    uint64_t last_attempt_id() const {
      return (reserved.empty() ? claim() : reserved.back().claim()).attempt_id;
    }

    // How long its outcome may wait for others. It must have ended.
    absl::Duration LongestWaitOfOutcome() const;

    Runtime& runtime;
    std::list<Job>::iterator place;  // In `jobs_` or `spare_jobs_`.
    bool parked = false;             // It waits for other tasks, or for room in a queue.
    bool has_slot = true;            // See v1::Batch::without_slot.
    bool gathers = false;            // See HandlerOptions::gather_outcomes.
    bool has_company = false;        // It came in a batch with others.
    absl::Duration deadline;         // By MonotonicNow.

    std::deque<Task> reserved;
    absl::Duration reserve_time;
    Interruption for_last = Interruption::kNone;  // Holds once the last of `reserved` begins.
  };

  // A thread that runs handlers. Its fields are guarded by `mutex_`.
  struct Runner {
    std::thread thread;
    bool busy = false;  // It is in a handler.
    bool exited = false;
  };

  enum class Phase : uint8_t {
    kWorking,
    kDraining,  // Running attempts may finish, and pinned ones begin.
    kStopping,  // No attempt begins.
    kLeaving,   // The goodbye waits for acknowledgements.
    kGoodbye,   // The goodbye waits for nothing.
    kEnded,
  };

  // What has happened on the present stream.
  struct StreamState {
    bool open = false;
    bool said_hello = false;
    bool accepted = false;
    bool said_draining = false;
    bool said_goodbye = false;

    // NextMessage last had nothing, so it is not called again without a Flush.
    bool idle = false;
  };

  // Releases `mutex_` for as long as it lives.
  class Unlocked {
   public:
    explicit Unlocked(absl::Mutex& mutex) ABSL_NO_THREAD_SAFETY_ANALYSIS : mutex_(mutex) {
      mutex_.Unlock();
    }
    Unlocked(const Unlocked&) = delete;
    Unlocked& operator=(const Unlocked&) = delete;
    ~Unlocked() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex_.Lock(); }

   private:
    absl::Mutex& mutex_;
  };

  // The link's side.
  void OnConnect() override;
  absl::Status OnMessage(Parser parse) override;
  const google::protobuf::MessageLite* NextMessage() override;
  bool OnDisconnect(const absl::Status& status) override;
  absl::StatusOr<std::shared_ptr<const Delivery>> Unpack(
      const std::shared_ptr<const Boxed<v1::WorkResponse>>& message, v1::Batch& batch);
  void Withdraw(const v1::WorkResponse& response) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WriteHello(v1::Hello& hello) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The runners' side.
  void RunTasks(Runner& runner) ABSL_LOCKS_EXCLUDED(mutex_);
  bool AwaitWork() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);  // False if the runner is to exit.
  void Rest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReadForWork() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunWithoutSlot(Runner& runner) ABSL_LOCKS_EXCLUDED(mutex_);
  void StartWithoutSlot() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool StartRunner(void (Runtime::*run)(Runner&)) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Job& Begin(Task task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool has_jobs_in_slots() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {  // Or parked.
    return jobs_.size() > jobs_without_slot_;
  }
  void Report(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Finish(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnResolved(Job& job) ABSL_LOCKS_EXCLUDED(mutex_);
  void Park(Job& job) ABSL_LOCKS_EXCLUDED(mutex_);
  uint32_t Unpark(Job& job) ABSL_LOCKS_EXCLUDED(mutex_);
  bool Gather(absl::Duration limit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FlushWithin(absl::Duration limit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool CanBegin() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeRunner() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  size_t Vacancies() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);  // Pairs of a slot and a thread.
  uint32_t TakeVacancy() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);    // Returns the slot.
  void WakeResumer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  size_t Running() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);  // Attempts that have a slot.

  // Reserved tasks. RunReserved reports the job's attempt, and runs the next without the lock.
  v1::Pack Reserve(Job& job, size_t least, size_t most) ABSL_LOCKS_EXCLUDED(mutex_);
  void RunReserved(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Reclaim(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReclaimAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReclaimOverdue(absl::Duration now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // In a shortage no more tasks run than do now. Run raises that bound again step by step.
  void OnShortage(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EaseShortage(absl::Duration now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool in_shortage() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return next_easing_ != absl::InfiniteDuration();
  }

  // Run's side. These release the lock at times.
  void Supervise() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EnforceTimeouts(absl::Duration now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StopAttempts() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SayGoodbye() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void JoinRunners(absl::FunctionRef<bool(const Runner&)> which)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Tells the running attempts that `which` picks to stop. It releases the lock at times.
  void Interrupt(Interruption cause, absl::FunctionRef<bool(const Job&)> which)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Sends what there is to send, unless the link is going to ask anyway. It releases the lock at
  // times.
  void Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Waits on `changed_` for `done`, until `deadline` by MonotonicNow.
  void AwaitChange(absl::FunctionRef<bool()> done, absl::Duration deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void BeginDrain(absl::Duration grace) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReturnBacklog() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);  // But for pinned attempts.

  Registry registry_;  // Only DropHandlers changes it.
  const Concurrency concurrency_;
  const v1::Hello hello_;  // Without claims.
  const absl::Duration drain_grace_;
  Services services_;
  Link link_;

  std::shared_ptr<const Packet> last_shared_;  // For whoever reads the link.
  Outbox::Message in_flight_;                  // For NextMessage and OnDisconnect.

  // Condition variables, not absl::Conditions, which every unlock would evaluate.
  absl::Mutex mutex_;
  absl::CondVar work_waits_;  // For idle runners.
  absl::CondVar slot_freed_;  // For attempts that resume.
  absl::CondVar changed_;     // For Run and WaitUntilConnected.

  Backlog backlog_ ABSL_GUARDED_BY(mutex_);
  Backlog without_slot_ ABSL_GUARDED_BY(mutex_);  // These wait only for their threads to start.
  Outbox outbox_ ABSL_GUARDED_BY(mutex_);
  std::vector<Claim> abandoned_ ABSL_GUARDED_BY(mutex_);  // Left for the goodbye to free.

  std::list<Job> jobs_ ABSL_GUARDED_BY(mutex_);  // Begun, and not finished.
  size_t jobs_without_slot_ ABSL_GUARDED_BY(mutex_) = 0;
  std::list<Job> spare_jobs_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Runtime> for_last_jobs_ ABSL_GUARDED_BY(mutex_);  // If any outlive Run.

  std::list<Runner> runners_ ABSL_GUARDED_BY(mutex_);
  std::vector<uint32_t> free_slots_ ABSL_GUARDED_BY(mutex_);
  size_t free_threads_ ABSL_GUARDED_BY(mutex_);
  size_t idle_runners_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t resuming_ ABSL_GUARDED_BY(mutex_) = 0;      // Attempts that wait for a slot.
  size_t most_running_ ABSL_GUARDED_BY(mutex_) = 0;  // In a shortage.
  bool waking_ ABSL_GUARDED_BY(mutex_) = false;      // A runner is waking, or reads the link.
  bool starting_without_slot_ ABSL_GUARDED_BY(mutex_) = false;
  bool resting_ ABSL_GUARDED_BY(mutex_) = false;
  bool starts_out_of_order_ ABSL_GUARDED_BY(mutex_) = false;     // A slot has reserved tasks.
  const Runner* last_runner_ ABSL_GUARDED_BY(mutex_) = nullptr;  // To begin a task.

  Phase phase_ ABSL_GUARDED_BY(mutex_) = Phase::kWorking;
  StreamState stream_ ABSL_GUARDED_BY(mutex_);
  uint64_t hellos_said_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_disconnection_ ABSL_GUARDED_BY(mutex_);
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);  // Why the worker must not connect again.

  // While outcomes wait for others, and so for `next_flush_`: the least of their limits.
  absl::Duration gathering_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteDuration();

  // By MonotonicNow.
  absl::Duration next_timeout_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteDuration();
  absl::Duration next_flush_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteDuration();
  absl::Duration next_reclaim_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteDuration();
  absl::Duration next_easing_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteDuration();
  absl::Duration shortage_logged_ ABSL_GUARDED_BY(mutex_) = -absl::InfiniteDuration();
  absl::Duration drain_deadline_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteDuration();
};

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_RUNTIME_RUNTIME_H_
