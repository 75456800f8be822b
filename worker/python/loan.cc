#include "worker/python/loan.h"

#include <algorithm>
#include <array>
#include <climits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/limits.h"
#include "common/status.h"
#include "worker/python/large_values.h"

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

constexpr absl::string_view kSeparator("\0", 1);

absl::StatusOr<std::string> FramesOfDependencies(Attempt& attempt) {
  std::string frames;
  for (size_t i = 0; i < attempt.dependency_count(); ++i) {
    TOWLINE_ASSIGN_OR_RETURN(Packet output, attempt.DependencyPacket(i));
    if (output.has_blob()) output.set_data(WriteAddress(output.blob()));
    absl::StrAppend(&frames, BytesOf(FrameHeader{FrameKind::kDependency, 0, output.data().size()}),
                    output.data());
  }
  return frames;
}

std::string DescribeTask(const Attempt& attempt, absl::string_view worker) {
  const std::array<uint64_t, 5> numbers = {attempt.claim().group_id, attempt.index(),
                                           attempt.attempt(), attempt.generation(),
                                           attempt.cancelled() ? 1U : 0U};
  std::string text = absl::StrCat(BytesOf(numbers), worker);
  for (const auto& [name, units] : attempt.resources()) {
    absl::StrAppend(&text, kSeparator, name, "=", units);
  }
  return text;
}

}  // namespace

void FailCall(Attempt& attempt, absl::string_view message, const char* type,
              std::string traceback) {
  // The end of a traceback says the most.
  traceback.erase(0, traceback.size() - std::min(traceback.size(), kMaxStackTraceBytes));
  attempt.Fail(v1::FAILURE_REASON_ERROR, absl::UnknownError(message), std::move(traceback));
  attempt.output().set_type(type);
}

// What a process has told of one call so far.
struct Loan::Reports {
  LargeValues files;
  absl::Duration deadline = absl::InfiniteDuration();
  Clue clue = Clue::kNone;
  std::string message;
  std::string traceback;
};

Loan::Loan(const HostOptions& host, const Context& context, std::unique_ptr<ProcessPool::Lent> lent)
    : host_(host),
      context_(context),
      lent_(std::move(lent)),
      process_(lent_->process()),
      reserves_(context.role == Role::kCall) {}

Loan::Loan(const HostOptions& host, const Context& context, ProcessPool::Process process,
           bool overlaps)
    : host_(host), context_(context), process_(std::move(process)), reserves_(!overlaps) {}

Loan::End Loan::Run(Attempt& attempt) {
  if (!sent_ && attempt.cancelled()) return End::kFailed;
  absl::StatusOr<std::string> dependencies = sent_ ? "" : FramesOfDependencies(attempt);
  if (!dependencies.ok()) {
    FailCall(attempt,
             WithContext(dependencies.status(), "cannot fetch a Future's value").message());
    return End::kFailed;
  }
  // An actor keeps its state. It asks whether an interrupt is meant for the call that it runs.
  const auto on_cancel = attempt.OnCancel(
      [this] { context_.role == Role::kMethod ? process_->Interrupt() : process_->Kill(); });
  if (!std::exchange(sent_, true)) Send(attempt, *dependencies);
  return Collect(attempt);
}

Loan::End Loan::Finish(Attempt& attempt) {
  process_->Send(FrameKind::kFinish, "", pending_number_);
  return Collect(attempt);
}

void Loan::Send(Attempt& attempt, absl::string_view dependencies) {
  process_->interrupted = false;
  process_->AwaitStop();
  process_->TellOfFreed();
  process_->GiveTokens(1);
  size_t most = std::min(process_->CallsWithin(kMostReserved), kMaxReservedCalls);
  if (context_.max_calls > 0) {
    most = std::min(most, context_.max_calls - process_->calls_ended() - 1);
  }
  // To kill a process for one call's time-out must harm no other.
  if (context_.timeout > absl::ZeroDuration() || !reserves_) most = 0;
  const Packet& input = attempt.input();
  const std::string address = input.has_blob() ? WriteAddress(input.blob()) : "";
  process_->SendCalls(attempt.shared().data(), dependencies,
                      input.has_blob() ? address : input.data(),
                      attempt.Reserve(process_->CallsWithin(kLeastReserved), most));
}

Loan::End Loan::Collect(Attempt& attempt) {
  Reports reports = {.files = LargeValues(attempt)};
  std::optional<End> end;
  while (!end.has_value()) {
    if (std::optional<Frame> frame = process_->Read(reports.deadline)) {
      end = Take(*frame, reports, attempt);
    } else if (process_->end().has_value()) {
      end = OnDeath(attempt);
    } else {
      has_timed_out_ = true;
      process_->Kill();
      process_->AwaitExit();
      attempt.Fail(v1::FAILURE_REASON_TIMED_OUT,
                   absl::UnknownError(absl::StrFormat("the call timed out after %g s",
                                                      absl::ToDoubleSeconds(context_.timeout))),
                   "");
      end = End::kFailed;
    }
  }
  SetParked(false, attempt);
  return *end;
}

std::optional<Loan::End> Loan::Take(Frame& frame, Reports& reports, Attempt& attempt) {
  switch (frame.kind) {
    case FrameKind::kReturned:
    case FrameKind::kRaised:
      return Conclude(frame, reports, attempt);
    case FrameKind::kBroken:
      FailCall(attempt, "the initializer failed: " + reports.message, kBrokenType,
               std::move(reports.traceback));
      process_->Kill();
      WatchForShutdown(attempt, reports.clue);
      return End::kFailed;
    case FrameKind::kPending:
      pending_number_ = frame.number;
      return End::kPending;
    case FrameKind::kMessage:
      reports.message = std::move(frame.payload);
      break;
    case FrameKind::kTraceback:
      reports.traceback = std::move(frame.payload);
      break;
    case FrameKind::kClue:
      reports.clue = std::max(reports.clue, static_cast<Clue>(frame.number));
      break;
    case FrameKind::kStarted:
      reports.deadline = internal::MonotonicNow() + context_.timeout;
      break;
    case FrameKind::kFetch:
      if (const std::optional<v1::BlobRef> blob = ReadAddress(frame.payload)) {
        AnswerWithFile(reports.files.Fetch(*blob));
        process_->tenant->ListenForFreed(attempt.client(), absl::Now() + kListeningPatience);
      } else {
        process_->Kill();
      }
      break;
    case FrameKind::kContent:
      process_->Send(FrameKind::kContent, reports.files.fetched());
      break;
    case FrameKind::kDraft:
      reports.deadline = absl::InfiniteDuration();  // The call itself has returned.
      AnswerWithFile(reports.files.BeginResult(frame.number, context_.patience));
      break;
    case FrameKind::kWhich:
      process_->Send(FrameKind::kWhich, DescribeTask(attempt, host_.worker->name()));
      break;
    case FrameKind::kEndpoint:
      process_->Send(FrameKind::kEndpoint, absl::StrJoin(EndpointVariables(host_.endpoint),
                                                         kSeparator, absl::PairFormatter("=")));
      break;
    case FrameKind::kPark:
    case FrameKind::kUnpark:
      SetParked(frame.kind == FrameKind::kPark, attempt);
      break;
    case FrameKind::kRecord:
      // An error comes again from the Flush at the attempt's end, and fails it.
      attempt.publisher()
          .Publish(TopicOf(attempt.claim().group_id, "runs"), std::move(frame.payload))
          .IgnoreError();
      break;
    default:
      process_->Kill();
  }
  return std::nullopt;
}

Loan::End Loan::Conclude(Frame& frame, Reports& reports, Attempt& attempt) {
  End end = frame.kind == FrameKind::kReturned ? End::kReturned : End::kFailed;
  if (end == End::kFailed) FailCall(attempt, reports.message, "", std::move(reports.traceback));
  if (end == End::kReturned && host_.embedded) reports.clue = Clue::kNone;
  if (end == End::kFailed || !frame.payload.empty()) {
    attempt.output().set_data(std::move(frame.payload));
  } else if (const absl::Status stored = reports.files.FinishResult(); !stored.ok()) {
    FailCall(attempt, WithContext(stored, "cannot store the result").message());
    end = End::kFailed;
  }
  attempt.SetRunTime(std::chrono::nanoseconds(frame.number));
  process_->tenant->stillborn.store(0, std::memory_order_relaxed);
  WatchForShutdown(attempt, reports.clue);
  return end;
}

void Loan::AnswerWithFile(const absl::StatusOr<std::string>& path) {
  if (!path.ok()) return process_->Send(FrameKind::kMissing, path.status().message());
  process_->Send(FrameKind::kFile, *path);
}

void Loan::SetParked(bool parked, Attempt& attempt) {
  if (context_.role != Role::kCall || std::exchange(parked_, parked) == parked) return;
  if (parked) attempt.Reclaim();
  attempt.SetBlocked(parked);
}

Loan::End Loan::OnDeath(Attempt& attempt) {
  attempt.Reclaim();
  const internal::ProgramEnd& end = *process_->end();
  if (attempt.cancelled()) return End::kFailed;
  if (end.start_error != 0) {
    FailCall(attempt, SystemError(end.start_error, "the worker cannot start Python").message());
  } else if (process_->TakeTokens(1) == 0) {
    FailCall(attempt, "the process that ran the call " + internal::DescribeEnd(end.wait_status),
             kCrashedType);
  } else if (process_->calls_ended() == 0 && ++process_->tenant->stillborn >= kMaxStillborn) {
    FailCall(attempt,
             absl::StrCat("a process ", internal::DescribeEnd(end.wait_status),
                          " while it started or ran the initializer"),
             kBrokenType);
  } else {
    return End::kUnstarted;
  }
  WatchForShutdown(attempt, Clue::kChildEnded);
  return End::kFailed;
}

void Loan::WatchForShutdown(Attempt& attempt, Clue clue) {
  if (context_.role != Role::kCall) return;  // It cannot run elsewhere.

  // The process may have begun this call before the signal that spoiled the last one came.
  signalled_ = process_->MetSignal() || clue == Clue::kSignal || (signalled_ && attempt.drains());
  if ((!signalled_ && clue == Clue::kNone) || process_->interrupted) return;

  // Nobody can tell whether a signal has ended a child of a child, so that gets a longer wait.
  attempt.WatchForShutdown(
      [this] { return signalled_ || process_->guardian().WasSignalled(); },
      {.run_time_per_wait = clue == Clue::kChildLives ? 50 : 10, .after_signal = absl::Seconds(1)});
}

}  // namespace towline::python
