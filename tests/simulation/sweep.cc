#include "tests/simulation/sweep.h"

#include <algorithm>
#include <iterator>
#include <string>
#include <utility>

namespace towline::simulation {
namespace {

constexpr char kSweepName[] = "sweep";  // Of the group, the handler and the cap.

// From this run on the script is not killed, and its inputs are good.
constexpr int kFirstCalmRun = 4;

}  // namespace

Sweep::Sweep(World& world, Coordinator& coordinator)
    : world_(world), random_(world.random()), coordinator_(coordinator) {
  if (world.mix().sweep_tasks == 0) return;
  for (int i = 0; i < world.mix().sweep_tasks; ++i) {
    Step& step = steps_.emplace_back();
    for (int edges = i == 0 ? 0 : random_.OneOf({0, 0, 1, 2}); edges > 0; --edges) {
      step.dependencies.push_back(random_.Below(i));
    }
    if (random_.Chance(0.3)) step.first_good_run = random_.Between(2, kFirstCalmRun);
  }
  cap_ = random_.OneOf({1, 2, 100});
  for (int i = random_.Between(1, 2); i > 0; --i) {
    v1::Hello hello = AdoptingHello(world.NewName("sweep-worker-"), kSweepName, kLongGrace);
    hello.set_slots(random_.Between(1, 3));
    const auto on_task = [this, place = workers_.size()](const auto& batch, const auto& task) {
      Work(*std::next(workers_.begin(), static_cast<ptrdiff_t>(place)), batch, task);
    };
    workers_.emplace_back(world, coordinator, kSweepNamespace, hello,
                          AdoptingWorker::Handlers{on_task});
  }
  Run();
}

bool Sweep::done() const { return std::ranges::all_of(workers_, &AdoptingWorker::has_left); }

void Sweep::Call(const v1::Call& call, Session::OnReply on_reply) {
  if (!session_.has_value()) session_.emplace(world_, coordinator_, kSweepNamespace);
  session_->Call(call, [this, on_reply = std::move(on_reply)](const v1::Reply& reply) {
    if (world_.Audit(!reply.has_refusal(), "a sound call is accepted", reply.refusal().message())) {
      on_reply(reply);
    }
  });
}

void Sweep::Run() {
  world_.Trace("the sweep begins run ", ++run_);
  this_run_ = {};
  session_.reset();
  step_of_index_.clear();
  for (Step& step : steps_) {
    const std::optional<v1::Result> result = std::exchange(step.result, std::nullopt);
    if (result.has_value() && result->has_failure()) step.failed_generation = result->generation();
  }
  if (run_ < kFirstCalmRun && random_.Chance(0.6)) {
    const Mix& mix = world_.mix();
    world_.After(random_.UpTo(40 * (mix.latency + mix.disk_time) + 4 * mix.task_time), this_run_,
                 [this] { Run(); });
  }

  v1::Call open;
  open.mutable_submit()->mutable_group()->set_name(kSweepName);
  v1::Call cancel;
  cancel.mutable_cancel()->mutable_group()->set_name(kSweepName);
  cancel.mutable_cancel()->set_only_unstarted(spares_started_ = random_.Chance(0.5));
  v1::Call get;
  get.mutable_get_group()->mutable_group()->set_name(kSweepName);
  Call(open, [=, this](const v1::Reply&) {
    Call(cancel, [=, this](const v1::Reply&) {
      Call(get, [this](const v1::Reply& reply) { SubmitAll(reply.get_group().group()); });
    });
  });
}

void Sweep::SubmitAll(const v1::GroupInfo& group) {
  world_.Reach(Situation::kRunningTaskResumed, group.counts().running() > 0);
  v1::Call call;
  v1::WaitAllRequest& wait = *call.mutable_wait_all();
  wait.mutable_group()->set_id(group.id());
  wait.set_order(v1::ORDER_COMPLETION);
  wait.set_follow(true);
  wait.mutable_cursor()->set_group_id(group.id());
  wait.mutable_cursor()->set_position(group.position());
  Call(call, [this](const v1::Reply& reply) { OnResults(reply); });
  for (size_t first = 0; first < steps_.size();) {
    const size_t end = first + 1 + random_.Below(steps_.size() - first);
    Submit(group, std::exchange(first, end), end);
  }
}

void Sweep::Submit(const v1::GroupInfo& group, size_t first, size_t end) {
  v1::Call call;
  v1::SubmitRequest& submit = *call.mutable_submit();
  submit.mutable_group()->set_id(group.id());
  submit.set_handler(kSweepName);
  submit.set_match_keys_only(true);
  submit.set_retry_before(group.position());
  submit.mutable_shared()->set_data(absl::StrCat(run_));
  submit.mutable_options()->mutable_cap()->set_key(kSweepName);
  submit.mutable_options()->mutable_cap()->set_running(cap_);
  for (size_t i = first; i < end; ++i) {
    submit.add_keys(absl::StrCat(i));
    submit.add_inputs()->set_data(absl::StrCat(i, " ", run_));
    submit.mutable_edges()->add_counts(steps_[i].dependencies.size());
    for (const size_t other : steps_[i].dependencies) {
      submit.mutable_edges()->add_keys(absl::StrCat(other));
    }
  }
  Call(call, [this, first](const v1::Reply& reply) {
    v1::Call wait;
    wait.mutable_wait_all()->mutable_group()->set_id(reply.submit().group_id());
    wait.mutable_wait_all()->set_order(random_.OneOf({v1::ORDER_INDEX, v1::ORDER_COMPLETION}));
    wait.mutable_wait_all()->set_only_finished(true);
    *wait.mutable_wait_all()->mutable_indices() = reply.submit().indices();
    for (size_t i = first; const uint64_t index : reply.submit().indices()) {
      step_of_index_[index] = i++;
    }
    Call(wait, [this](const v1::Reply& found) { OnResults(found); });
  });
}

void Sweep::OnResults(const v1::Reply& reply) {
  const auto has_result = [](const Step& step) { return step.result.has_value(); };
  if (std::ranges::all_of(steps_, has_result)) return;
  for (const v1::Result& result : reply.wait_all().results()) {
    const auto known = step_of_index_.find(result.index());
    if (known == step_of_index_.end()) continue;
    Step& step = steps_[known->second];
    world_.Audit(std::cmp_greater(result.generation(), step.failed_generation) &&
                     result.failure().reason() != v1::FAILURE_REASON_CANCELLED,
                 "a run hears of no failure that it has superseded", "step ", known->second);
    world_.Audit(step.result.value_or(result).generation() == result.generation(),
                 "a run revives a task once", "step ", known->second);
    world_.Audit(result.has_failure() || result.output().data() == absl::StrCat(known->second),
                 "a key finds its own task", "step ", known->second);
    if (!result.has_failure()) step.good_generation = result.generation();
    step.result = result;
  }
  if (!std::ranges::all_of(steps_, has_result)) return;
  this_run_ = {};
  world_.After(absl::ZeroDuration(), this_run_, [this] { Conclude(); });
}

void Sweep::Conclude() {
  const auto has_failed = [this](size_t i) { return !steps_[i].has_succeeded(); };
  for (const Step& step : steps_) {
    const v1::Failure failure = step.result.value_or(v1::Result()).failure();
    world_.Audit(failure.reason() != v1::FAILURE_REASON_DEPENDENCY_FAILED ||
                     std::ranges::any_of(step.dependencies, has_failed),
                 "a dependant blames no old failure", failure.message());
  }
  if (!std::ranges::all_of(steps_, &Step::has_succeeded)) {
    world_.Audit(run_ < kFirstCalmRun || spares_started_, "a revived task gets the new input",
                 run_);
    return Run();
  }
  session_.emplace(world_, coordinator_, kSweepNamespace);
  v1::Call call;
  call.mutable_release()->mutable_group()->set_name(kSweepName);
  session_->Call(
      call, [this](const v1::Reply&) { std::ranges::for_each(workers_, &AdoptingWorker::Leave); });
}

void Sweep::Work(AdoptingWorker& worker, const v1::Batch& batch, const v1::Assignment& task) {
  const std::string& input = task.input().data();
  const size_t place = std::stoul(input);
  const std::string run = input.substr(input.find(' ') + 1);
  const Step& step = steps_.at(place);
  world_.Reach(Situation::kRevivedByKey, task.generation() > 0);
  world_.Reach(Situation::kCapReached, ++running_ == cap_);
  world_.Audit(running_ <= cap_, "a cap holds", running_, " tasks run");
  // An attempt that was cancelled long ago can arrive only now.
  world_.Audit(task.generation() < step.good_generation, "a success is never run again", "step ",
               place);
  world_.Audit(batch.shared().data() == run, "an input comes with its shared packet", input);
  const auto is_same = [](const v1::Dependency& given, size_t asked) {
    return given.output().data() == absl::StrCat(asked);
  };
  world_.Audit(std::ranges::equal(batch.dependencies(), step.dependencies, is_same),
               "a dependant gets its dependencies, in order", "step ", place);
  const bool fails = std::stoi(run) < step.first_good_run;
  world_.After(random_.UpTo(world_.mix().task_time), lifetime_,
               [this, &worker, place, fails, id = task.attempt_id()] {
                 --running_;
                 fails ? worker.Fail(id, "as planned") : worker.Succeed(id, absl::StrCat(place));
               });
}

}  // namespace towline::simulation
