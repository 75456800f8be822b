#include "cli/subcommands/probe.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "common/status.h"

namespace towline::cli {
namespace {

constexpr char kProbeReady[] = "ready";
constexpr size_t kMaxProbeAnswerBytes = 4096;

// Returns a socket on which `attach`, which is bind or connect, has succeeded for `path`. No call
// on it waits for longer than `timeout`. NOT_FOUND if nobody listens there.
absl::StatusOr<FileDescriptor> AttachToPath(decltype(&connect) attach, const std::string& path,
                                            absl::Duration timeout = absl::Seconds(1)) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return absl::InvalidArgumentError(absl::StrCat("the path of a socket has at most ",
                                                   sizeof(address.sun_path) - 1, " bytes: ", path));
  }
  path.copy(address.sun_path, path.size());
  FileDescriptor end(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  // Zero would mean no limit.
  const timeval limit = absl::ToTimeval(std::max(timeout, absl::Milliseconds(1)));
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO}) {
    setsockopt(end.get(), SOL_SOCKET, option, &limit, sizeof(limit));
  }
  if (attach(end.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) {
    return end;
  }
  const int error = errno;
  if (error == ECONNREFUSED) return absl::NotFoundError("no worker listens on " + path);
  return SystemError(error, "cannot use the probe socket " + path);
}

bool IsAbandonedSocket(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_socket(path, ignored) &&
         absl::IsNotFound(AttachToPath(connect, path).status());
}

class Probe final : public Subcommand {
 public:
  Help help() const override {
    return {"probe", "Check a worker on this machine, for a container's health check", "SOCKET",
            "It exits with 0 if the worker answers, and with 1 if not. It needs no token.\n\n"
            "Example:\n"
            "  towline worker --exec --probe-socket /tmp/probe &\n"
            "  towline probe --ready /tmp/probe\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("SOCKET", path_, "The worker's --probe-socket");
    flags.Switch("--ready", must_be_ready_, "Also fail unless it is connected to its coordinator");
    flags.Value("--timeout", "TIME", timeout_, "How long to wait for the answer (5s)");
  }

  absl::StatusOr<int> Run() override {
    // To Docker, 1 is the only status that means unhealthy.
    constexpr int kExitUnhealthy = 1;
    const absl::StatusOr<std::string> answer = Ask();
    if (absl::IsInvalidArgument(answer.status())) return answer.status();
    if (!answer.ok()) {
      Note(answer.status().message());
      return kExitUnhealthy;
    }
    TOWLINE_RETURN_IF_ERROR(Print(Printable(*answer) + "\n"));
    return must_be_ready_ && *answer != kProbeReady ? kExitUnhealthy : kExitOk;
  }

 private:
  absl::StatusOr<std::string> Ask() const {
    TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor worker, AttachToPath(connect, path_, timeout_));
    std::array<char, kMaxProbeAnswerBytes> answer = {};
    const ssize_t size = read(worker.get(), answer.data(), answer.size());
    if (size > 0) return std::string(answer.data(), size);
    return absl::UnavailableError(absl::StrCat("the worker at ", path_, " did not answer within ",
                                               absl::FormatDuration(timeout_)));
  }

  std::string path_;
  bool must_be_ready_ = false;
  absl::Duration timeout_ = absl::Seconds(5);
};

}  // namespace

absl::StatusOr<std::unique_ptr<ProbeSocket>> ProbeSocket::Listen(const std::string& path,
                                                                 Check check) {
  if (IsAbandonedSocket(path)) unlink(path.c_str());
  TOWLINE_ASSIGN_OR_RETURN(FileDescriptor listener, AttachToPath(bind, path));
  if (listen(listener.get(), SOMAXCONN) != 0) return SystemError(errno, "cannot listen on " + path);
  return absl::WrapUnique(new ProbeSocket(path, std::move(listener), std::move(check)));
}

ProbeSocket::ProbeSocket(std::string path, FileDescriptor listener, Check check)
    : path_(std::move(path)),
      listener_(std::move(listener)),
      check_(std::move(check)),
      thread_([this] { Answer(); }) {}

ProbeSocket::~ProbeSocket() {
  closed_.Set();
  thread_.join();
  unlink(path_.c_str());
}

void ProbeSocket::Answer() const {
  while (closed_.AwaitReadable(listener_.get())) {
    const FileDescriptor caller(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!caller.is_open()) {
      absl::SleepFor(kTick);  // Out of descriptors, it would spin.
      continue;
    }
    const absl::Status status = check_();
    const std::string answer =
        status.ok() ? kProbeReady : absl::StrCat("alive, but ", status.message());
    send(caller.get(), answer.data(), std::min(answer.size(), kMaxProbeAnswerBytes),
         MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

std::unique_ptr<Subcommand> ProbeSubcommand() { return std::make_unique<Probe>(); }

}  // namespace towline::cli
