#include "cli/pipeline/run.h"

#include <algorithm>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "cli/pipeline/pump.h"
#include "cli/pipeline/run_queues.h"
#include "cli/pipeline/stalls.h"
#include "cli/pipeline/task_step.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"

namespace towline::spec {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);

// How often a queue that nobody reads is used, so that it does not expire during a long run.
constexpr absl::Duration kKeepAlive = absl::Minutes(10);

// The most that a crash can make the next runner print again.
constexpr size_t kPrintedItems = 1024;

// Finished passes that may wait for a slow earlier one, for each that may be under way.
constexpr size_t kReorderFactor = 4;

// Each part of a run is a job on a thread of its own. The first error stops them all.
class Runner {
 public:
  Runner(const Graph& graph, Client& client, const std::string& run, const RunOptions& options,
         RunQueues queues, Console& console)
      : graph_(graph),
        options_(options),
        queues_(std::move(queues)),
        console_(console),
        input_edges_(graph.EdgesOf(kStdin)),
        input_(queues_.mark, TargetsOf(input_edges_)),
        stalls_(graph, queues_.edges, client, console) {
    for (const Edge& edge : graph.edges)
      writers_.push_back(std::max<size_t>(1, edge.writers.size()));
    for (size_t stage = 0; stage < graph.stages.size(); ++stage) AddStage(stage, client, run);
  }

  RunResult Run(Watchdog& watchdog) && {
    RunResult result = {.status = RunToEnd()};
    if (result.status.ok()) result.status = ListFailed(result.failed);
    watchdog.OnEnding();
    Stop();
    for (std::thread& thread : threads_) thread.join();
    if (started_) result.stages = Stats();
    steps_.clear();
    const absl::MutexLock lock(&mutex_);
    result.status.Update(bad_input_);
    return result;
  }

 private:
  std::vector<Pump::Target> TargetsOf(const std::vector<size_t>& edges) const {
    std::vector<Pump::Target> targets;
    targets.reserve(edges.size());
    for (const size_t edge : edges) {
      targets.push_back({queues_.edges[edge], graph_.edges[edge].has_gaps});
    }
    return targets;
  }

  void AddStage(size_t place, Client& client, const std::string& run) {
    const Stage& stage = graph_.stages[place];
    const StageQueues& own = queues_.stages[place];
    const size_t parallelism = stage.spec.parallelism();
    pipeline::ModuleOptions module = {
        // Runs that share an external queue must not take over from each other.
        .name = absl::StrCat(run, "/", stage.spec.name()),
        .failed_inputs = own.failed,
        .max_in_flight = parallelism,
        .ordered = stage.spec.ordered(),
        .reorder_window = std::min(kReorderFactor * parallelism, kMaxSlots),
        .profile = options_.profile,
    };
    if (stage.spec.join() == v1::JOIN_ZIP) module.join = pipeline::JoinZip();
    if (stage.spec.join() == v1::JOIN_TIMESTAMP) {
      module.join = pipeline::JoinByTimestamp(FromProto(stage.spec.tolerance()));
    }
    for (const size_t edge : stage.inputs) {
      module.inputs.emplace_back(graph_.edges[edge].queue.name(), queues_.edges[edge]);
    }
    for (const size_t edge : stage.outputs) module.outputs.push_back(queues_.edges[edge]);
    if (own.relay.has_value()) module.outputs = {*own.relay};

    TaskStep* step = steps_
                         .emplace_back(std::make_unique<TaskStep>(
                             graph_, stage, client, options_, RunPrefix(run), own.failed, console_))
                         .get();
    modules_.push_back(std::make_unique<pipeline::Module>(
        std::move(module), pipeline::AsyncStep(std::bind_front(&TaskStep::Begin, step))));
    modules_.back()->OnFailure(std::bind_front(&TaskStep::OnNoOutput, step));
  }

  absl::Status RunToEnd() {
    // Nothing moves until the input is known to be the run's.
    if (input_edges_.empty()) {
      TOWLINE_RETURN_IF_ERROR(input_.Open().status());
    } else {
      Start([this] { return FeedInput(); });
      TOWLINE_RETURN_IF_ERROR(Await([this] { return matched_; }));
    }
    started_ = true;
    if (options_.retry_failed) TOWLINE_RETURN_IF_ERROR(StartRetries());
    for (size_t stage = 0; stage < graph_.stages.size(); ++stage) StartStage(stage);
    if (!input_edges_.empty()) Start([this] { return EndInput(); });
    for (const size_t edge : graph_.EdgesOf(kStdout)) {
      TOWLINE_RETURN_IF_ERROR(PrintAll(queues_.edges[edge]));
    }
    TOWLINE_RETURN_IF_ERROR(Await([this] { return jobs_ == 0; }));
    return CheckSinks(Stats());
  }

  void Start(std::function<absl::Status()> job) ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    ++jobs_;
    threads_.emplace_back([this, job = std::move(job)] {
      const absl::Status status = job();
      const absl::MutexLock end_lock(&mutex_);
      --jobs_;
      error_.Update(status);
    });
  }

  // Ticks until `done`, which is called with the lock held.
  absl::Status Await(absl::FunctionRef<bool()> done) ABSL_LOCKS_EXCLUDED(mutex_) {
    const auto over = [&] { return !error_.ok() || done(); };
    while (true) {
      {
        const absl::MutexLock lock(&mutex_);
        if (mutex_.AwaitWithDeadline(absl::Condition(&over), next_tick_)) return error_;
      }
      TOWLINE_RETURN_IF_ERROR(Tick());
    }
  }

  absl::Status error() ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    return error_;
  }

  absl::Status Tick() {
    const absl::Time now = absl::Now();
    if (now < next_tick_) return absl::OkStatus();
    const std::vector<pipeline::ModuleStats> stats = Stats();
    TOWLINE_RETURN_IF_ERROR(console_.Tick(stats));
    TOWLINE_RETURN_IF_ERROR(CheckSinks(stats));
    if (started_) stalls_.Observe(now, stats, steps_);
    if (now >= next_keep_alive_) {
      next_keep_alive_ = now + kKeepAlive;
      for (const StageQueues& own : queues_.stages) {
        if (own.failed.has_value()) own.failed->Reopen(now).IgnoreError();
      }
    }
    next_tick_ = absl::Now() + kTick;
    return absl::OkStatus();
  }

  // A module would go on without a queue that somebody has closed or deleted.
  static absl::Status CheckSinks(const std::vector<pipeline::ModuleStats>& stats) {
    for (const pipeline::ModuleStats& stage : stats) {
      TOWLINE_RETURN_IF_ERROR(WithContext(stage.last_sink_error, "stage `" + stage.name + "`"));
    }
    return absl::OkStatus();
  }

  std::vector<pipeline::ModuleStats> Stats() const {
    std::vector<pipeline::ModuleStats> stats;
    for (size_t stage = 0; stage < modules_.size(); ++stage) {
      stats.emplace_back(modules_[stage]->stats()).name = graph_.stages[stage].spec.name();
      stats.back().failed += steps_[stage]->failed_gaps();
    }
    return stats;
  }

  void Stop() ABSL_LOCKS_EXCLUDED(mutex_) {
    {
      const absl::MutexLock lock(&mutex_);
      error_.Update(absl::CancelledError("the run has stopped"));
    }
    console_.StopInput();
    input_.Cancel();
    for (Pump& relay : relays_) relay.Cancel();
    for (Consumer& consumer : consumers_) consumer.Cancel();
    // Stopping waits a while for room. Aborting does not, but would end an external queue.
    const auto external = [](const Edge& edge) { return edge.queue.external(); };
    if (options_.name.empty() && std::ranges::none_of(graph_.edges, external)) {
      for (const auto& module : modules_) {
        if (!module->Abort(absl::Now()).ok()) break;
      }
    }
    for (const auto& module : modules_) module->Stop();
    for (const auto& step : steps_) step->Cancel();
  }

  // One writer of each of these edges has ended. The last closes it.
  absl::Status Finish(const std::vector<size_t>& edges) ABSL_LOCKS_EXCLUDED(mutex_) {
    for (const size_t edge : edges) {
      {
        const absl::MutexLock lock(&mutex_);
        TOWLINE_RETURN_IF_ERROR(error_);
        if (--writers_[edge] > 0) continue;
      }
      // To an external queue the whole run is one writer, which a module may have finished already.
      CloseOptions close;
      if (graph_.edges[edge].queue.external()) {
        close.writer = modules_[graph_.edges[edge].writers[0]]->name();
      }
      TOWLINE_RETURN_IF_ERROR(queues_.edges[edge].Close(close));
    }
    return absl::OkStatus();
  }

  absl::Status FeedInput() ABSL_LOCKS_EXCLUDED(mutex_) {
    absl::Status status = PumpInput(console_, options_, graph_.timestamped, input_, [this] {
      const absl::MutexLock lock(&mutex_);
      matched_ = true;
    });
    const absl::MutexLock lock(&mutex_);
    if (!status.ok() && !(matched_ && absl::IsInvalidArgument(status))) return status;
    bad_input_ = status;
    fed_ = true;
    return absl::OkStatus();
  }

  // Apart from FeedInput, which can be done before the retries are counted as writers.
  absl::Status EndInput() ABSL_LOCKS_EXCLUDED(mutex_) {
    {
      const auto over = [this] { return fed_ || !error_.ok(); };
      const absl::MutexLock lock(&mutex_, absl::Condition(&over));
    }
    return Finish(input_edges_);
  }

  void StartStage(size_t place) {
    const Stage& stage = graph_.stages[place];
    const StageQueues& own = queues_.stages[place];
    const auto start = [&](std::function<absl::Status()> job) {
      Start([&stage, job = std::move(job)] {
        return WithContext(job(), "stage `" + stage.spec.name() + "`");
      });
    };
    start([this, place] { return steps_[place]->Collect(); });
    start([this, place, &stage, &own] {
      modules_[place]->Spin();
      TOWLINE_RETURN_IF_ERROR(modules_[place]->status());
      TOWLINE_RETURN_IF_ERROR(error());
      steps_[place]->Finish();
      return own.relay.has_value() ? own.relay->Close() : Finish(stage.outputs);
    });
    if (!own.relay.has_value()) return;
    Consumer& source = consumers_.emplace_back(own.relay->NewConsumer({.name = "relay"}));
    Pump& pump = relays_.emplace_back(*own.relay_mark, TargetsOf(stage.outputs));
    start([this, &stage, &source, &pump] {
      TOWLINE_RETURN_IF_ERROR(PumpQueue(source, stage.spec.emit() == v1::EMIT_LINES, pump));
      return Finish(stage.outputs);
    });
  }

  bool IsRetryable(const Stage& stage) const {
    const Edge& input = graph_.edges[stage.inputs[0]];
    return stage.inputs.size() == 1 && !input.leads_to_join && !input.queue.external();
  }

  absl::Status StartRetries() ABSL_LOCKS_EXCLUDED(mutex_) {
    for (size_t place = 0; place < graph_.stages.size(); ++place) {
      const Stage& stage = graph_.stages[place];
      const std::optional<Queue>& failed = queues_.stages[place].failed;
      if (!failed.has_value() || !IsRetryable(stage)) continue;
      // Those that fail again come after these.
      TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, failed->Info());
      Consumer& source = consumers_.emplace_back(failed->NewConsumer({.name = "retry"}));
      {
        const absl::MutexLock lock(&mutex_);
        ++writers_[stage.inputs[0]];
      }
      Start([this, &stage, &source, count = info.waiting() + info.leased()] {
        TOWLINE_RETURN_IF_ERROR(PutBack(source, count, queues_.edges[stage.inputs[0]]));
        return Finish(stage.inputs);
      });
    }
    return absl::OkStatus();
  }

  static absl::Status PutBack(Consumer& source, uint64_t count, const Queue& input) {
    for (; count > 0; --count) {
      TOWLINE_ASSIGN_OR_RETURN(const std::optional<Item> item, source.Get());
      if (!item.has_value()) break;
      TOWLINE_ASSIGN_OR_RETURN(Packet packet, item->As<Packet>());
      packet.mutable_metadata()->erase(pipeline::kErrorKey);
      TOWLINE_RETURN_IF_ERROR(Exchange().Ack(source, *item).Put(input, std::move(packet)).Commit());
    }
    return absl::OkStatus();
  }

  absl::Status PrintAll(const Queue& queue) {
    Consumer& consumer =
        consumers_.emplace_back(queue.NewConsumer({.name = kStdout, .leave_blobs = true}));
    while (true) {
      TOWLINE_RETURN_IF_ERROR(error());
      TOWLINE_RETURN_IF_ERROR(Tick());
      const absl::StatusOr<std::vector<Item>> items = consumer.GetBatch(kPrintedItems, next_tick_);
      if (absl::IsDeadlineExceeded(items.status())) continue;
      if (!items.ok() || items->empty()) return items.status();
      TOWLINE_RETURN_IF_ERROR(console_.Print(*items));
      TOWLINE_RETURN_IF_ERROR(consumer.Ack(*items));
      absl::Status flushed;
      while (absl::IsDeadlineExceeded(flushed = consumer.Flush(absl::Now() + kTick))) {
        TOWLINE_RETURN_IF_ERROR(Tick());
      }
      TOWLINE_RETURN_IF_ERROR(flushed);
    }
  }

  absl::Status ListFailed(std::vector<RunResult::Failed>& list) const {
    for (size_t place = 0; place < graph_.stages.size(); ++place) {
      const std::optional<Queue>& failed = queues_.stages[place].failed;
      if (!failed.has_value()) continue;
      TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, failed->Info());
      const uint64_t items = info.waiting() + info.leased();
      if (items > 0) list.push_back({info.name(), items, IsRetryable(graph_.stages[place])});
    }
    return absl::OkStatus();
  }

  const Graph& graph_;
  const RunOptions& options_;
  const RunQueues queues_;
  Console& console_;
  const std::vector<size_t> input_edges_;
  Pump input_;
  std::vector<std::unique_ptr<pipeline::Module>> modules_;
  std::vector<std::unique_ptr<TaskStep>> steps_;

  // Only the thread of Run changes these.
  std::list<Consumer> consumers_;
  std::list<Pump> relays_;
  std::vector<std::thread> threads_;
  Stalls stalls_;
  bool started_ = false;
  absl::Time next_tick_ = absl::Now() + kTick;
  absl::Time next_keep_alive_ = absl::Now() + kKeepAlive;

  absl::Mutex mutex_;
  size_t jobs_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  std::vector<size_t> writers_ ABSL_GUARDED_BY(mutex_);  // Of each edge, that have not ended.
  bool matched_ ABSL_GUARDED_BY(mutex_) = false;
  bool fed_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status bad_input_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

RunResult Run(const Graph& graph, Client& client, const RunOptions& options, Console& console) {
  const bool named = !options.name.empty();
  if (absl::Status status = CheckName(options.name); named && !status.ok()) {
    return {WithContext(status, "the run")};
  }
  const std::string run = named ? options.name : "unnamed." + RandomId();
  Watchdog watchdog(client, console);
  absl::StatusOr<RunQueues> queues = RunQueues::Open(graph, client, run, options, console);
  RunResult result =
      queues.ok() ? Runner(graph, client, run, options, *std::move(queues), console).Run(watchdog)
                  : RunResult{queues.status()};
  if (named && (absl::IsAborted(result.status) || absl::IsNotFound(result.status))) {
    result.status = WithContext(result.status, "another runner has the run, or it was released");
  }
  watchdog.OnEnding();
  if (!named && !options.embedded) ReleaseRun(client, run).IgnoreError();  // Or it expires.
  return result;
}

}  // namespace towline::spec
