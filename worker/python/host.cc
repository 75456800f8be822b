#include "worker/python/host.h"

#include <algorithm>
#include <array>
#include <climits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/limits.h"
#include "common/status.h"
#include "worker/python/large_values.h"
#include "worker/runtime/attempt.h"

namespace towline::python {
namespace {

using internal::Attempt;

// A slot reserves more than its share of quick calls, up to this much work, or the last of a map
// would go in ever smaller lots.
constexpr absl::Duration kLeastReserved = absl::Milliseconds(1);
constexpr absl::Duration kMostReserved = absl::Milliseconds(10);

// With the first call's, as many tokens as any pipe holds.
constexpr size_t kMaxReservedCalls = PIPE_BUF - 1;

// Without news of dropped objects a process only keeps them longer.
constexpr absl::Duration kListeningPatience = absl::Seconds(1);

// An Executor is broken if this many of its processes in a row die before their first call.
constexpr int kMaxStillborn = 3;

void FailCall(Attempt& attempt, absl::string_view message, std::string traceback = "") {
  // The end of a traceback says the most.
  traceback.erase(0, traceback.size() - std::min(traceback.size(), kMaxStackTraceBytes));
  attempt.Fail(v1::FAILURE_REASON_ERROR, absl::UnknownError(message), std::move(traceback));
}

absl::StatusOr<std::string> FramesOfDependencies(Attempt& attempt) {
  std::string frames;
  for (size_t i = 0; i < attempt.dependency_count(); ++i) {
    TOWLINE_ASSIGN_OR_RETURN(Packet output, attempt.DependencyPacket(i));
    if (output.has_blob()) output.set_data(WriteAddress(output.blob()));
    const FrameHeader header = {FrameKind::kDependency, attempt.dependency(i).index(),
                                output.data().size()};
    absl::StrAppend(&frames, BytesOf(header), output.data());
  }
  return frames;
}

// A slot's use of a process, for one call and those that it reserves behind that.
class Loan final : public internal::Delegate {
 public:
  Loan(const HostOptions& host, ProcessPool::Process process, const Context& context)
      : host_(host),
        process_(std::move(process)),
        timeout_(context.timeout),
        patience_(context.patience),
        max_calls_(context.max_calls) {}

  ~Loan() override {
    const bool worn = max_calls_ > 0 && process_->calls_ended() >= max_calls_;
    host_.processes->GiveBack(process_, process_->usable() && !worn);
  }

  void Allow(size_t count) override { process_->GiveTokens(count); }
  size_t Revoke(size_t most) override { return process_->TakeTokens(most); }
  bool has_next_outcome() const override { return process_->has_unread(); }

  // Gives `attempt` its outcome. Returns false instead if the process has died before the call.
  bool Run(Attempt& attempt);

 private:
  void Send(Attempt& attempt, absl::string_view dependencies);
  bool Collect(Attempt& attempt);
  void AnswerWithFile(const absl::StatusOr<std::string>& path);
  bool OnDeath(Attempt& attempt);
  void WatchForShutdown(Attempt& attempt, Clue clue);

  const HostOptions& host_;
  const ProcessPool::Process process_;
  const absl::Duration timeout_;
  const absl::Duration patience_;
  const uint64_t max_calls_;
  bool sent_ = false;
  bool signalled_ = false;  // During the last call.
};

bool Loan::Run(Attempt& attempt) {
  if (!sent_ && attempt.cancelled()) return true;
  absl::StatusOr<std::string> dependencies = sent_ ? "" : FramesOfDependencies(attempt);
  if (!dependencies.ok()) {
    FailCall(attempt,
             WithContext(dependencies.status(), "cannot fetch a Future's value").message());
    return true;
  }
  const auto on_cancel = attempt.OnCancel([this] { process_->Kill(); });
  if (!std::exchange(sent_, true)) Send(attempt, *dependencies);
  return Collect(attempt);
}

void Loan::Send(Attempt& attempt, absl::string_view dependencies) {
  process_->interrupted = false;
  process_->AwaitStop();
  process_->TellOfFreed();
  process_->GiveTokens(1);
  size_t most = std::min(process_->CallsWithin(kMostReserved), kMaxReservedCalls);
  if (max_calls_ > 0) most = std::min(most, max_calls_ - process_->calls_ended() - 1);
  // To kill a process for one call's time-out must harm no other.
  if (timeout_ > absl::ZeroDuration()) most = 0;
  const Packet& input = attempt.input();
  const std::string address = input.has_blob() ? WriteAddress(input.blob()) : "";
  process_->SendCalls(attempt.shared().data(), dependencies,
                      input.has_blob() ? address : input.data(),
                      attempt.Reserve(process_->CallsWithin(kLeastReserved), most));
}

bool Loan::Collect(Attempt& attempt) {
  absl::Duration deadline = absl::InfiniteDuration();
  Clue clue = Clue::kNone;
  std::string message;
  std::string traceback;
  LargeValues files(attempt);
  while (std::optional<Frame> frame = process_->Read(deadline)) {
    switch (frame->kind) {
      case FrameKind::kRaised:
        FailCall(attempt, message, std::move(traceback));
        [[fallthrough]];
      case FrameKind::kReturned:
        if (frame->kind == FrameKind::kReturned && host_.embedded) clue = Clue::kNone;
        if (frame->kind == FrameKind::kRaised || !frame->payload.empty()) {
          attempt.output().set_data(std::move(frame->payload));
        } else if (const absl::Status stored = files.FinishResult(); !stored.ok()) {
          FailCall(attempt, WithContext(stored, "cannot store the result").message());
        }
        attempt.SetRunTime(std::chrono::nanoseconds(frame->number));
        process_->tenant->stillborn.store(0, std::memory_order_relaxed);
        WatchForShutdown(attempt, clue);
        return true;
      case FrameKind::kBroken:
        FailCall(attempt, "the initializer failed: " + message, std::move(traceback));
        attempt.output().set_type(kBrokenType);
        process_->Kill();
        WatchForShutdown(attempt, clue);
        return true;
      case FrameKind::kMessage:
        message = std::move(frame->payload);
        break;
      case FrameKind::kTraceback:
        traceback = std::move(frame->payload);
        break;
      case FrameKind::kClue:
        clue = std::max(clue, static_cast<Clue>(frame->number));
        break;
      case FrameKind::kStarted:
        deadline = internal::MonotonicNow() + timeout_;
        break;
      case FrameKind::kFetch:
        if (const std::optional<v1::BlobRef> blob = ReadAddress(frame->payload)) {
          AnswerWithFile(files.Fetch(*blob));
          process_->tenant->ListenForFreed(attempt.client(), absl::Now() + kListeningPatience);
        } else {
          process_->Kill();
        }
        break;
      case FrameKind::kContent:
        process_->Send(FrameKind::kContent, files.fetched());
        break;
      case FrameKind::kDraft:
        deadline = absl::InfiniteDuration();  // The call itself has returned.
        AnswerWithFile(files.BeginResult(frame->number, patience_));
        break;
      case FrameKind::kWhich:
        process_->Send(FrameKind::kWhich,
                       BytesOf(std::array<uint64_t, 2>{attempt.index(), attempt.attempt() - 1}));
        break;
      default:
        process_->Kill();
    }
  }
  if (process_->end().has_value()) return OnDeath(attempt);

  process_->Kill();
  while (process_->Read(absl::InfiniteDuration()).has_value()) {
  }
  attempt.Fail(v1::FAILURE_REASON_TIMED_OUT,
               absl::UnknownError(absl::StrFormat("the call timed out after %g s",
                                                  absl::ToDoubleSeconds(timeout_))),
               "");
  return true;
}

void Loan::AnswerWithFile(const absl::StatusOr<std::string>& path) {
  if (!path.ok()) return process_->Send(FrameKind::kMissing, path.status().message());
  process_->Send(FrameKind::kFile, *path);
}

bool Loan::OnDeath(Attempt& attempt) {
  attempt.Reclaim();
  const internal::ProgramEnd& end = *process_->end();
  if (attempt.cancelled()) return true;
  if (end.start_error != 0) {
    FailCall(attempt, SystemError(end.start_error, "the worker cannot start Python").message());
  } else if (process_->TakeTokens(1) == 0) {
    FailCall(attempt, "the process that ran the call " + internal::DescribeEnd(end.wait_status));
    attempt.output().set_type(kCrashedType);
  } else if (process_->calls_ended() == 0 && ++process_->tenant->stillborn >= kMaxStillborn) {
    FailCall(attempt, absl::StrCat("a process ", internal::DescribeEnd(end.wait_status),
                                   " while it started or ran the initializer"));
    attempt.output().set_type(kBrokenType);
  } else {
    return false;
  }
  WatchForShutdown(attempt, Clue::kChildEnded);
  return true;
}

void Loan::WatchForShutdown(Attempt& attempt, Clue clue) {
  // The process may have begun this call before the signal that spoiled the last one came.
  signalled_ = process_->MetSignal() || clue == Clue::kSignal || (signalled_ && attempt.drains());
  if ((!signalled_ && clue == Clue::kNone) || process_->interrupted) return;
  // Nobody can tell whether a signal has ended a child of a child, so that gets a longer wait.
  attempt.WatchForShutdown(
      [this] { return signalled_ || process_->guardian().WasSignalled(); },
      {.run_time_per_wait = clue == Clue::kChildLives ? 50 : 10, .after_signal = absl::Seconds(1)});
}

absl::Status RunCall(const HostOptions& host, Attempt& attempt) {
  while (attempt.delegate == nullptr || !static_cast<Loan&>(*attempt.delegate).Run(attempt)) {
    attempt.delegate = nullptr;
    TOWLINE_ASSIGN_OR_RETURN(const Context context, Context::Parse(attempt.shared(), host.python));
    TOWLINE_ASSIGN_OR_RETURN(ProcessPool::Process process,
                             host.processes->Borrow(attempt.claim().group_id, attempt.client()));
    attempt.delegate = std::make_unique<Loan>(host, std::move(process), context);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status HandleCalls(Worker& worker, HostOptions options) {
  const auto handler = [host = std::move(options)](TaskContext& context) {
    const absl::Status status = RunCall(host, static_cast<Attempt&>(context));
    if (status.ok()) return absl::OkStatus();
    return absl::UnknownError(absl::StrCat("the worker cannot run the call: ", status.message()));
  };
  return worker.Register(kHandler, handler, {.stream_input = true}, std::source_location(),
                         /*reserved=*/true);
}

}  // namespace towline::python
