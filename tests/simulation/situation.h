// The situations that runs are meant to reach. The quick set fails if one never comes up, since an
// audit proves nothing about a situation that it has not seen.

#ifndef TOWLINE_TESTS_SIMULATION_SITUATION_H_
#define TOWLINE_TESTS_SIMULATION_SITUATION_H_

#include <array>
#include <cstdint>

#include "absl/strings/string_view.h"

// clang-format off
#define TOWLINE_SITUATIONS(X) \
  X(CrashKeptTransaction) \
  X(CrashLostTransaction) \
  X(PageLoaded) \
  X(BlobDeleted) \
  X(LeaseLapsed) \
  X(BlobMended) \
  X(StandInFilled) \
  X(StandInUnreadable) \
  X(LargeMessage) \
  X(RequestLost) \
  X(ReplyLost) \
  X(SubmitRepeated) \
  X(WaitResumed) \
  X(ClientCrashed) \
  X(NameUsedAgain) \
  X(ExpiredNameUsedAgain) \
  X(ConflictRefused) \
  X(GroupGone) \
  X(WaitExplained) \
  X(Prefetched) \
  X(TasksPacked) \
  X(TypedTasksPacked) \
  X(OutcomesPacked) \
  X(ResultsPacked) \
  X(Retracted) \
  X(Overtook) \
  X(SharedCached) \
  X(SecretsSent) \
  X(Parked) \
  X(ChildrenFoundAgain) \
  X(Adopted) \
  X(AdoptedAfterRestart) \
  X(BackTooLate) \
  X(TakenOver) \
  X(StaleOutcome) \
  X(Drained) \
  X(GoodbyeWithTasks) \
  X(WorkerPaused) \
  X(CutShortByShutdown) \
  X(RetriedAfterFailure) \
  X(RetriedAfterLoss) \
  X(NewGeneration) \
  X(SuccessRevived) \
  X(DependantStarted) \
  X(ResourcesHeld) \
  X(Succeeded) \
  X(Failed) \
  X(TimedOut) \
  X(Cancelled) \
  X(LostAlone) \
  X(LostAtMostOnce) \
  X(DependencyFailed) \
  X(InvalidOutput) \
  X(IdleSlotAudited) \
  X(PublishRepeated) \
  X(SubscriptionResumed) \
  X(LeftBehind) \
  X(SkippedToLatest) \
  X(NoticeSeen) \
  X(BarrierOpened) \
  X(BarrierFinished) \
  X(NodeMissed) \
  X(NodeRestarted) \
  X(PutRepeated) \
  X(QueueFull) \
  X(Redelivered) \
  X(ExchangeBlocked) \
  X(ExchangeAborted) \
  X(DeadLetter) \
  X(EdgeFollowed) \
  X(ChainFailed) \
  X(FreedWithoutGrace) \
  X(ForgottenButPinned) \
  X(ReleasedButPinned) \
  X(PageDropped) \
  X(CallPrefetched) \
  X(StateLost) \
  X(RevivedByKey) \
  X(RunningTaskResumed) \
  X(CapReached) \
  X(ActorCalled) \
  X(HostBlamed) \
  X(HostedWorkerLost)
// clang-format on

namespace towline::simulation {

#define TOWLINE_ENUMERATOR(name) k##name,
enum class Situation { TOWLINE_SITUATIONS(TOWLINE_ENUMERATOR) };
#undef TOWLINE_ENUMERATOR

#define TOWLINE_NAME(name) absl::string_view(#name),
inline constexpr std::array kSituationNames = {TOWLINE_SITUATIONS(TOWLINE_NAME)};
#undef TOWLINE_NAME

// How often each was reached, in the order of kSituationNames.
using SituationCounts = std::array<uint64_t, kSituationNames.size()>;

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_SITUATION_H_
