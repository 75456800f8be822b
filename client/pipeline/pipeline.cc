#include "client/pipeline/pipeline.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/pipeline/runner.h"
#include "common/status.h"

namespace towline::pipeline {
namespace {

using internal::Progress;
using Modules = std::vector<std::unique_ptr<Module>>;

size_t CountWriters(const Modules& modules, const Queue& queue) {
  return std::ranges::count_if(modules, [&queue](const std::unique_ptr<Module>& module) {
    return std::ranges::count(module->options().outputs, queue) > 0;
  });
}

bool Reads(const Module& module, const Queue& queue) {
  const std::vector<InputQueue>& inputs = module.options().inputs;
  return std::ranges::find(inputs, queue, &InputQueue::queue) != inputs.end();
}

double Share(absl::Duration part, absl::Duration whole) {
  return whole > absl::ZeroDuration() ? std::min(absl::FDivDuration(part, whole), 1.0) : 0;
}

// Not if it has made passes without `profile`, or has not run in this process.
bool IsTimed(const ModuleStats& stats) {
  return stats.busy > absl::ZeroDuration() ||
         (stats.passes == 0 && stats.elapsed > absl::ZeroDuration());
}

std::string FormatBusy(const ModuleStats& stats) {
  if (!IsTimed(stats)) return "-";
  return absl::StrFormat("%.0f%%", 100 * Share(stats.busy, stats.elapsed * stats.max_in_flight));
}

std::string FormatTime(absl::Duration time) {
  if (time == absl::ZeroDuration()) return "-";
  if (time < absl::Milliseconds(1))
    return absl::StrFormat("%.1f us", absl::ToDoubleMicroseconds(time));
  if (time < absl::Seconds(1)) return absl::StrFormat("%.1f ms", absl::ToDoubleMilliseconds(time));
  return absl::StrFormat("%.1f s", absl::ToDoubleSeconds(time));
}

}  // namespace

Module& Pipeline::Add(ModuleOptions options, Step step) {
  return *modules_.emplace_back(std::make_unique<Module>(std::move(options), std::move(step)));
}

Module& Pipeline::Add(ModuleOptions options, AsyncStep step) {
  return *modules_.emplace_back(std::make_unique<Module>(std::move(options), std::move(step)));
}

absl::Status Pipeline::Check() const {
  absl::flat_hash_set<std::string> names;
  for (const std::unique_ptr<Module>& module : modules_) {
    TOWLINE_RETURN_IF_ERROR(module->status());
    if (!names.insert(module->name()).second) {
      return absl::InvalidArgumentError(
          absl::StrCat("two modules are named `", module->name(), "`"));
    }
    for (const Queue& output : module->options().outputs) {
      const size_t writers = CountWriters(modules_, output);
      if (writers == 1) continue;
      TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, output.Info());
      if (info.options().writers() >= writers) continue;
      return absl::InvalidArgumentError(absl::StrCat(
          writers, " modules write to queue `", output.name(),
          "`, which would close before all have finished; create it with writers = ", writers));
    }
  }
  return absl::OkStatus();
}

absl::Status Pipeline::Run(Mode mode) {
  TOWLINE_RETURN_IF_ERROR(Check());
  std::vector<bool> were_cut_off;
  were_cut_off.reserve(modules_.size());
  for (const std::unique_ptr<Module>& module : modules_) were_cut_off.push_back(IsCutOff(*module));
  mode == Mode::kParallel ? RunOnThreads(were_cut_off) : RunInTurn(were_cut_off);
  for (const std::unique_ptr<Module>& module : modules_) TOWLINE_RETURN_IF_ERROR(module->status());
  return absl::OkStatus();
}

bool Pipeline::IsCutOff(const Module& module) const {
  const std::vector<Queue>& outputs = module.options().outputs;
  if (outputs.empty() || !module.runner_->context().output_callbacks.empty()) return false;
  return std::ranges::all_of(outputs, [this](const Queue& output) {
    const auto reads = [&output](const auto& other) { return Reads(*other, output); };
    if (std::ranges::none_of(modules_, reads)) return false;
    const absl::StatusOr<v1::QueueInfo> info =
        output.Info(absl::Now() + queue_internal::kAnswerTime);
    return info.ok() && info->closed();
  });
}

absl::Status Pipeline::Conclude(Module& module, bool was_cut_off) {
  if (was_cut_off || !absl::IsFailedPrecondition(module.status()) || !IsCutOff(module)) {
    return module.status();
  }
  for (const InputQueue& input : module.options().inputs) {
    const bool wanted = std::ranges::any_of(modules_, [&](const auto& other) {
      return Reads(*other, input.queue) && !IsCutOff(*other);
    });
    if (wanted || CountWriters(modules_, input.queue) == 0) continue;
    TOWLINE_RETURN_IF_ERROR(input.queue.Close());
  }
  module.runner_->Excuse();
  return absl::OkStatus();
}

void Pipeline::RunOnThreads(const std::vector<bool>& were_cut_off) {
  std::vector<std::jthread> threads;
  threads.reserve(modules_.size());
  for (size_t i = 0; i < modules_.size(); ++i) {
    threads.emplace_back([this, i, &were_cut_off] {
      modules_[i]->Spin();
      if (!Conclude(*modules_[i], were_cut_off[i]).ok()) Stop();
    });
  }
}

void Pipeline::RunInTurn(const std::vector<bool>& were_cut_off) {
  const auto waker = std::make_shared<queue_internal::Waker>();
  for (const std::unique_ptr<Module>& module : modules_) {
    module->runner_->context().waker->AddFollower(waker);
  }
  std::vector<bool> ended(modules_.size());
  for (size_t running = modules_.size(); running > 0;) {
    const uint64_t epoch = waker->epoch();
    bool moved = false;
    for (size_t i = 0; i < modules_.size(); ++i) {
      if (ended[i]) continue;
      const Progress progress = modules_[i]->runner_->Spin(Mode::kSequential);
      moved = moved || progress == Progress::kPass || progress == Progress::kEnded;
      if (progress != Progress::kEnded) continue;
      ended[i] = true;
      --running;
      if (!Conclude(*modules_[i], were_cut_off[i]).ok()) Stop();
    }
    if (!moved) waker->Wait(epoch, absl::InfiniteFuture());
  }
}

absl::Status Pipeline::RunOnly(absl::string_view name) {
  TOWLINE_RETURN_IF_ERROR(Check());
  std::vector<std::string> names;
  for (const std::unique_ptr<Module>& module : modules_) {
    names.push_back(module->name());
    if (module->name() != name) continue;
    const bool was_cut_off = IsCutOff(*module);
    module->Spin();
    return Conclude(*module, was_cut_off);
  }
  return absl::NotFoundError(
      absl::StrCat("no module is named `", name, "`; there are: ", absl::StrJoin(names, ", ")));
}

absl::Status Pipeline::Shutdown(absl::Time deadline) {
  absl::Status status;
  for (const std::unique_ptr<Module>& module : modules_) {
    if (module->options().inputs.empty()) status.Update(module->Shutdown(deadline));
    for (const InputQueue& input : module->options().inputs) {
      if (CountWriters(modules_, input.queue) == 0) status.Update(input.queue.Close({}, deadline));
    }
  }
  return status;
}

absl::Status Pipeline::Abort(absl::Time deadline) {
  // Every module hears of it first, so that none takes a closed output for an error.
  for (const std::unique_ptr<Module>& module : modules_) {
    module->runner_->Intend(internal::Runner::Intent::kAbort);
  }
  absl::Status status;
  for (const std::unique_ptr<Module>& module : modules_) status.Update(module->Abort(deadline));
  return status;
}

void Pipeline::Stop() {
  for (const std::unique_ptr<Module>& module : modules_) module->Stop();
}

bool Pipeline::is_working() const {
  // A packet can slip from a module that is yet to be asked to one that has been, but not without
  // a pass. So the answer is no only if two rounds agree and no pass came between.
  const auto passes = [this] {
    uint64_t sum = 0;
    for (const ModuleStats& module : stats()) sum += module.passes;
    return sum;
  };
  const auto any = [this] { return std::ranges::any_of(modules_, &Module::is_working); };
  const uint64_t before = passes();
  if (any()) return true;
  return any() || passes() != before;
}

std::vector<ModuleStats> Pipeline::stats() const {
  std::vector<ModuleStats> all;
  all.reserve(modules_.size());
  for (const std::unique_ptr<Module>& module : modules_) all.push_back(module->stats());
  return all;
}

absl::Status Pipeline::Restart(absl::Time deadline) {
  for (const std::unique_ptr<Module>& module : modules_) {
    TOWLINE_RETURN_IF_ERROR(module->Restart(deadline));
  }
  return absl::OkStatus();
}

std::string FormatProfile(const std::vector<ModuleStats>& modules) {
  int width = sizeof("module") - 1;
  for (const ModuleStats& stats : modules)
    width = std::max(width, static_cast<int>(stats.name.size()));
  // Shares are of each module's own time, so one that ended early can be the busiest by share.
  const auto busiest = std::ranges::max_element(
      modules, {}, [](const ModuleStats& stats) { return stats.busy / stats.max_in_flight; });
  const bool all_timed = std::ranges::all_of(modules, IsTimed);
  std::string table =
      absl::StrFormat("%-*s %10s %8s %8s %10s %9s %5s %9s %8s\n", width, "module", "passes",
                      "failed", "dropped", "per second", "per pass", "busy", "no input", "no room");
  for (const ModuleStats& stats : modules) {
    const bool marked = all_timed && &stats == &*busiest && stats.busy > absl::ZeroDuration();
    absl::StrAppendFormat(&table, "%-*s %10d %8d %8d %10.1f %9s %5s %8.0f%% %7.0f%%%s\n", width,
                          stats.name, stats.passes, stats.failed, stats.dropped,
                          stats.passes_per_second(), FormatTime(stats.time_per_pass()),
                          FormatBusy(stats), 100 * Share(stats.blocked_on_input, stats.elapsed),
                          100 * Share(stats.blocked_on_output, stats.elapsed),
                          marked ? "  <- bottleneck" : "");
  }
  if (!all_timed) table += "To find the bottleneck, run every module here, with `profile`.\n";
  return table;
}

}  // namespace towline::pipeline
