#include "server/rpc/plain_sessions.h"

#include <glog/logging.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <list>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/synchronization/notification.h"
#include "common/endpoint.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/engine/job_thread.h"

namespace towline {
namespace {

struct FrameHeader {
  uint32_t payload_bytes = 0;
  uint32_t code = 0;
};

std::string BeginFrame(size_t payload_bytes, absl::StatusCode code) {
  const FrameHeader header = {static_cast<uint32_t>(payload_bytes), static_cast<uint32_t>(code)};
  std::string frame;
  frame.reserve(sizeof(header) + payload_bytes);
  return std::move(frame.append(reinterpret_cast<const char*>(&header), sizeof(header)));
}

bool Receive(int socket, void* target, size_t size) {
  auto* next = static_cast<char*>(target);
  while (size > 0) {
    const ssize_t got = recv(socket, next, size, MSG_WAITALL);
    if (got == 0 || (got < 0 && errno != EINTR)) return false;
    next += std::max<ssize_t>(got, 0);
    size -= std::max<ssize_t>(got, 0);
  }
  return true;
}

// Returns what is left. If the socket is broken, its reader finds that out.
absl::string_view Send(int socket, absl::string_view bytes, int flags) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket, bytes.data(), bytes.size(), flags | MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return errno == EAGAIN ? bytes : "";
    bytes.remove_prefix(std::max<ssize_t>(sent, 0));
  }
  return bytes;
}

}  // namespace

// Serve and Interrupt are for other threads, and the rest for the loop.
class PlainSessions::Session final : public Engine::Peer {
 public:
  Session(FileDescriptor socket, Engine& engine, const Engine::Post& post)
      : socket_(std::move(socket)), engine_(engine), post_(post) {}

  // Returns when the connection has ended, and the loop has nothing more to do with it.
  void Serve() {
    post_([this] { Attach(); });
    for (FrameHeader header; Receive(socket_.get(), &header, sizeof(header));) {
      std::string bytes(std::min<size_t>(header.payload_bytes, kMaxRequestBytes), '\0');
      const auto request = std::make_shared<Boxed<v1::SessionRequest>>();
      if (bytes.size() < header.payload_bytes ||
          !Receive(socket_.get(), bytes.data(), bytes.size()) ||
          !(*request)->ParseFromString(bytes)) {
        break;
      }
      {
        const absl::MutexLock lock(&mutex_, absl::Condition(&wants_input_));
        wants_input_ = false;
      }
      post_([this, request] { Perform(**request); });
    }
    Interrupt();
    AwaitOnLoop([this] { engine_.Detach(std::exchange(id_, 0)); });
    writer_.reset();
    AwaitOnLoop([] {});
  }

  void Interrupt() { shutdown(socket_.get(), SHUT_RDWR); }

  void Deliver(Boxed<v1::SessionResponse> message) override {
    std::string frame = BeginFrame(message->ByteSizeLong(), absl::StatusCode::kOk);
    std::ignore = message->AppendToString(&frame);
    const absl::string_view rest = Send(socket_.get(), frame, MSG_DONTWAIT);
    if (rest.empty()) return engine_.core().OnWritable(id_);
    writer_->Post([this, rest = std::string(rest)] {
      Send(socket_.get(), rest, 0);
      post_([this] {
        if (id_ != 0) engine_.core().OnWritable(id_);
      });
    });
  }

  void Close(const absl::Status& status) override {
    id_ = 0;
    const std::string text(status.message());
    writer_->Post([this, frame = BeginFrame(text.size(), status.code()) + text] {
      Send(socket_.get(), frame, 0);
      Interrupt();
    });
    ResumeReading();
  }

  void ResumeReading() override {
    const absl::MutexLock lock(&mutex_);
    wants_input_ = true;
  }

 private:
  void Attach() {
    if (!engine_.availability().ok()) return Close(engine_.availability());
    id_ = engine_.Attach(*this);
    engine_.core().OpenSession(id_, kDefaultNamespace, /*acknowledges=*/true);
    engine_.core().AllowStandIns(id_);
  }

  void Perform(const v1::SessionRequest& request) {
    if (id_ == 0) return ResumeReading();
    for (const v1::Call& call : request.calls()) engine_.core().OnCall(id_, call);
    if (!engine_.PauseUntilWanted(id_)) ResumeReading();
  }

  void AwaitOnLoop(const std::function<void()>& function) {
    absl::Notification done;
    post_([&] {
      function();
      done.Notify();
    });
    done.WaitForNotification();
  }

  const FileDescriptor socket_;
  Engine& engine_;
  const Engine::Post& post_;
  core::PeerId id_ = 0;  // While it is a peer of the engine.

  absl::Mutex mutex_;
  bool wants_input_ ABSL_GUARDED_BY(mutex_) = true;

  // For what the socket does not take at once.
  std::unique_ptr<JobThread> writer_ = std::make_unique<JobThread>();
};

absl::StatusOr<std::unique_ptr<PlainSessions>> PlainSessions::Listen(const std::string& path,
                                                                     Engine& engine,
                                                                     Engine::Post post) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) return SystemError(ENAMETOOLONG, path);
  path.copy(address.sun_path, path.size());
  unlink(path.c_str());
  FileDescriptor listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!listener.is_open() ||
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      chmod(path.c_str(), S_IRUSR | S_IWUSR) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    return SystemError(errno, "cannot listen on " + path);
  }
  return absl::WrapUnique(new PlainSessions(std::move(listener), engine, std::move(post)));
}

PlainSessions::PlainSessions(FileDescriptor listener, Engine& engine, Engine::Post post)
    : listener_(std::move(listener)),
      engine_(engine),
      post_(std::move(post)),
      acceptor_(&PlainSessions::Run, this) {}

PlainSessions::~PlainSessions() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
    shutdown(listener_.get(), SHUT_RDWR);
  }
  acceptor_.join();
}

void PlainSessions::Run() {
  constexpr absl::Duration kPauseInShortage = absl::Milliseconds(10);
  struct Connection {
    std::unique_ptr<Session> session;
    std::future<void> served;  // Its destructor waits.
  };
  std::list<Connection> connections;
  while (true) {
    FileDescriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    connections.remove_if([](const Connection& connection) {
      return connection.served.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    const absl::MutexLock lock(&mutex_);
    if (!socket.is_open()) mutex_.AwaitWithTimeout(absl::Condition(&stopping_), kPauseInShortage);
    if (stopping_) break;
    if (!socket.is_open()) continue;
    try {
      auto session = std::make_unique<Session>(std::move(socket), engine_, post_);
      std::future<void> served = std::async(std::launch::async, &Session::Serve, session.get());
      connections.push_back({std::move(session), std::move(served)});
    } catch (const std::system_error& error) {
      LOG_FIRST_N(WARNING, 1) << "a client has to connect again: " << error.what();
    }
  }
  for (const Connection& connection : connections) connection.session->Interrupt();
}

}  // namespace towline
