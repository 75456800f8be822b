#include "worker/python/call_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/inlined_vector.h"
#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/limits.h"
#include "common/process/output_pipe.h"
#include "common/status.h"
#include "worker/machine/monotonic.h"
#include "worker/machine/spool.h"

namespace towline::python {
namespace {

using internal::MonotonicNow;

constexpr size_t kPipeBytes = 256 * kKiB;

// In the order of `printing_`.
constexpr std::array<const char*, 3> kPrintedTypes = {kNotesType, kStdoutType, kStderrType};

// The reports of this many quick calls or more are left to gather, for this long at most. Each read
// becomes a message and a commit, which cost as much as a hundred such calls.
constexpr size_t kLeastGathered = 8;
constexpr absl::Duration kLongestGathering = absl::Milliseconds(2);

constexpr absl::Duration kExitPatience = absl::Seconds(3);

}  // namespace

absl::StatusOr<std::shared_ptr<CallProcess>> CallProcess::Start(const ProcessOptions& options) {
  std::shared_ptr<CallProcess> process(new CallProcess);
  absl::Status launched = process->Launch(options);
  if (launched.ok()) return process;
  process->end_.emplace();
  return launched;
}

absl::Status CallProcess::Launch(const ProcessOptions& options) {
  Pipe orders;
  Pipe reports;
  auto& [notes, out, err] = printing_;
  for (Pipe* pipe : {&orders, &reports, &tokens_, &signals_, &ready_, &will_, &notes, &out, &err}) {
    if (!options.captures && pipe == &out) break;
    TOWLINE_ASSIGN_OR_RETURN(*pipe, MakePipe());
  }
  orders_ = std::move(orders.write_end);
  reports_ = std::move(reports.read_end);
  // This fails once the user's allowance is used up, which costs only speed.
  for (const int fd : {orders_.get(), reports_.get()}) fcntl(fd, F_SETPIPE_SZ, kPipeBytes);
  for (const int fd : {reports_.get(), tokens_.read_end.get(), signals_.write_end.get(),
                       will_.read_end.get(), will_.write_end.get()}) {
    fcntl(fd, F_SETFL, O_NONBLOCK);
  }
  buffer_.resize(kPipeBytes);
  folder_ = absl::StrCat(internal::TemporaryFolder(), "/towline-modules-",
                         absl::Hex(absl::Uniform<uint64_t>(absl::BitGen())));

  internal::Program program = {
      .argv = options.command,
      .environment = internal::InheritedEnvironment(options.variables),
      .files = {options.captures ? out.write_end.get() : STDOUT_FILENO,
                options.captures ? err.write_end.get() : STDERR_FILENO, orders.read_end.get(),
                reports.write_end.get(), tokens_.read_end.get(), notes.write_end.get(),
                signals_.write_end.get(), ready_.write_end.get(), will_.write_end.get()},
      .scratch_folder = folder_,
      .blocks_interrupt = true};
  program.argv.push_back(folder_);
  for (const auto& [name, value] : options.variables) {
    if (value.empty()) program.environment.push_back(name + "=");  // No GPU is not all of them.
  }
  TOWLINE_ASSIGN_OR_RETURN(guardian_, internal::Guardian::Start(options.open_files));
  return guardian_->Launch(program);
}

CallProcess::~CallProcess() {
  AwaitExit();
  internal::RemoveTree(folder_);
}

void CallProcess::AwaitExit() {
  AskToExit();
  while (!end_.has_value() && MonotonicNow() < exit_deadline_ && !Poll(-1, exit_deadline_)) {
    Forward();
  }
  if (!end_.has_value()) Bury();
}

std::vector<uint64_t> CallProcess::AwaitReady(absl::Duration timeout) {
  std::array<pollfd, 2> sources = {
      {{guardian_->end_event(), POLLIN}, {ready_.read_end.get(), POLLIN}}};
  poll(sources.data(), sources.size(), static_cast<int>(absl::ToInt64Milliseconds(timeout)));
  if (sources[0].revents != 0) Kill();
  const std::string bytes = internal::ReadAvailable(ready_).value_or("");
  std::vector<uint64_t> numbers(bytes.size() / sizeof(uint64_t));
  std::copy_n(bytes.data(), numbers.size() * sizeof(uint64_t),
              reinterpret_cast<char*>(numbers.data()));
  return numbers;
}

void CallProcess::Wake() const {
  WriteAll(ready_.write_end.get(), BytesOf(uint64_t{0})).IgnoreError();
}

void CallProcess::AskToExit() {
  orders_.Close();
  exit_deadline_ = std::min(exit_deadline_, MonotonicNow() + kExitPatience);
}

void CallProcess::AwaitStop() {
  while (unanswered_ > 0 && !end_.has_value()) Read(absl::InfiniteDuration());
}

void CallProcess::GiveTokens(size_t count) const {
  WriteAll(tokens_.write_end.get(), std::string(count, '\0')).IgnoreError();
}

size_t CallProcess::TakeTokens(size_t most) const {
  std::string tokens(most, '\0');
  return std::max<ssize_t>(read(tokens_.read_end.get(), tokens.data(), most), 0);
}

void CallProcess::SendCalls(absl::string_view context, absl::string_view dependencies,
                            absl::string_view first, const v1::Pack& others) {
  if (context != context_) {
    context_ = std::string(context);
    Send(FrameKind::kContext, context);
  }
  std::string sizes(BytesOf<uint64_t>(first.size()));
  for (const uint64_t size : others.sizes()) absl::StrAppend(&sizes, BytesOf(size));
  unanswered_ = 1 + others.sizes_size();
  Write({dependencies, BytesOf(FrameHeader{FrameKind::kRun, 0, sizes.size()}), sizes, first,
         others.data()});
}

void CallProcess::Send(FrameKind kind, absl::string_view payload, uint64_t number) {
  Write({BytesOf(FrameHeader{kind, number, payload.size()}), payload});
}

void CallProcess::TellOfFreed() {
  std::shared_ptr<const std::string> freed = tenant->Freed();
  int unread_bytes = 0;
  // A process that has been stopped would never make room.
  if (freed == freed_ || ioctl(orders_.get(), FIONREAD, &unread_bytes) != 0 || unread_bytes > 0) {
    return;
  }
  freed_ = std::move(freed);
  Send(FrameKind::kFree, *freed_);
}

// One system call, so that the process wakes once.
void CallProcess::Write(std::initializer_list<absl::string_view> parts) {
  absl::InlinedVector<iovec, 5> vectors;
  for (const absl::string_view part : parts) {
    vectors.push_back({const_cast<char*>(part.data()), part.size()});
  }
  size_t written =
      std::max<ssize_t>(writev(orders_.get(), vectors.data(), static_cast<int>(parts.size())), 0);
  for (const absl::string_view part : parts) {
    const size_t done = std::min(written, part.size());
    written -= done;
    if (!WriteAll(orders_.get(), part.substr(done)).ok()) return;
  }
}

std::optional<Frame> CallProcess::Read(absl::Duration deadline) {
  std::optional<Frame> frame;
  while (!(frame = reader_.Take(unread_)).has_value()) {
    if (end_.has_value()) return std::nullopt;
    LetReportsGather();
    const bool ended = Poll(reports_.get(), deadline);
    const ssize_t got = read(reports_.get(), buffer_.data(), buffer_.size());
    unread_ = {buffer_.data(), static_cast<size_t>(std::max<ssize_t>(got, 0))};
    if (got == 0 || (got < 0 && ended)) Bury();
    has_printed_ = Forward();
    for (const char number : internal::ReadAvailable(signals_).value_or("")) {
      met_signal_ |= absl::c_linear_search(internal::kShutdownSignals, number);
    }
    if (got < 0 && MonotonicNow() >= deadline) return std::nullopt;
  }
  if (frame->kind == FrameKind::kStopped || frame->kind == FrameKind::kPending) unanswered_ = 0;
  if (frame->kind == FrameKind::kDraft) draft_bytes_ = std::min(frame->number, kMaxBlobBytes);
  if (frame->kind == FrameKind::kReturned || frame->kind == FrameKind::kRaised) {
    unanswered_ -= std::min<size_t>(unanswered_, 1);
    ++calls_ended_;
    last_nanos_ = frame->number;
    last_bytes_ = frame->payload.size() + std::exchange(draft_bytes_, 0);
  }
  return frame;
}

void CallProcess::LetReportsGather() const {
  const size_t calls = std::min(unanswered_, CallsWithin(kLongestGathering));
  // A process whose pipe for printing is full would stand still.
  if (calls >= kLeastGathered && !has_printed_ && !reader_.within_frame()) {
    absl::SleepFor(absl::Nanoseconds(calls * last_nanos_));
  }
}

size_t CallProcess::CallsWithin(absl::Duration time) const {
  if (last_nanos_ == 0) return 0;
  return std::min(absl::ToInt64Nanoseconds(time) / last_nanos_,
                  kPipeBytes / 2 / (sizeof(FrameHeader) + last_bytes_));
}

bool CallProcess::Poll(int fd, absl::Duration deadline) const {
  std::array<pollfd, 5> sources = {{{guardian_->end_event(), POLLIN},
                                    {fd, POLLIN},
                                    {printing_[0].read_end.get(), POLLIN},
                                    {printing_[1].read_end.get(), POLLIN},
                                    {printing_[2].read_end.get(), POLLIN}}};
  const timespec left = absl::ToTimespec(std::max(deadline - MonotonicNow(), absl::ZeroDuration()));
  ppoll(sources.data(), sources.size(), deadline == absl::InfiniteDuration() ? nullptr : &left,
        nullptr);
  return sources[0].revents != 0 || guardian_->has_heard_end();
}

void CallProcess::Bury() {
  Kill();
  end_ = guardian_->Wait().value_or(internal::kKilled);
  met_signal_ |= end_->ByShutdownSignal();
  Forward();
  std::vector<Bequest> will;
  for (Bequest entry; read(will_.read_end.get(), &entry, sizeof(entry)) == sizeof(entry);) {
    will.push_back(entry);
  }
  if (!will.empty()) tenant->Cancel(will);
}

bool CallProcess::has_will() const {
  pollfd will = {will_.read_end.get(), POLLIN};
  return poll(&will, 1, 0) > 0;
}

// A read that empties a pipe cuts no piece of a note in two.
bool CallProcess::Forward() {
  const absl::MutexLock lock(&forwarding_);
  std::vector<Packet> events;
  for (size_t i = 0; i < printing_.size() && printing_[i].read_end.is_open(); ++i) {
    std::string data = internal::ReadAvailable(printing_[i]).value_or("");
    if (data.empty() || tenant == nullptr) continue;
    events.emplace_back().set_data(std::move(data));
    events.back().set_type(kPrintedTypes[i]);
  }
  if (events.empty()) return false;
  tenant->Publish(std::move(events));
  return true;
}

bool CallProcess::MetSignal() { return std::exchange(met_signal_, false); }

void CallProcess::Interrupt() {
  interrupted = true;
  guardian_->Signal(SIGINT);
}

void CallProcess::Kill() {
  killed_ = true;
  guardian_->Signal(SIGKILL);
}

}  // namespace towline::python
