#include "server/web/listener.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <event2/listener.h>
#include <glog/logging.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/web/connections.h"

namespace towline::web {
namespace {

// The request line too. There is room for the cookies of other programs on the same host.
constexpr size_t kMaxHeaderBytes = 16 * kKiB;

constexpr size_t kJobThreads = 2;
constexpr size_t kMaxWaitingJobs = 128;

// The page can load its own files and nothing else, and no string can become markup or script.
constexpr std::array<std::pair<const char*, const char*>, 5> kCommonHeaders = {{
    {"Content-Security-Policy",
     "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
     "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
     "require-trusted-types-for 'script'; trusted-types 'none'"},
    {"Cache-Control", "no-store"},
    {"Cross-Origin-Resource-Policy", "same-origin"},
    {"Referrer-Policy", "no-referrer"},
    {"X-Content-Type-Options", "nosniff"},
}};

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

std::string TextOrEmpty(const char* text) { return text == nullptr ? "" : text; }

// Frees the request. Its caller may have gone.
void Send(evhttp_request* request, const Response& response) {
  evkeyvalq* headers = evhttp_request_get_output_headers(request);
  for (const auto& [name, value] : kCommonHeaders) evhttp_add_header(headers, name, value);
  evhttp_add_header(headers, "Content-Type", response.type);
  evhttp_add_header(headers, "Content-Length", absl::StrCat(response.body.size()).c_str());
  if (response.code == Code::kUnauthorized) {
    evhttp_add_header(headers, "WWW-Authenticate", R"(Basic realm="Towline", charset="UTF-8")");
  } else if (response.code == Code::kMethodNotAllowed) {
    evhttp_add_header(headers, "Allow", "GET, HEAD");
  }
  if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD) {
    evbuffer_add(evhttp_request_get_output_buffer(request), response.body.data(),
                 response.body.size());
  }
  evhttp_send_reply(request, static_cast<int>(response.code), /*reason=*/nullptr, nullptr);
}

// Returns whether the query is well-formed.
bool ReadParameters(const char* query, Request& request) {
  evkeyvalq pairs{};
  if (evhttp_parse_query_str(query, &pairs) != 0) return false;
  for (const evkeyval* pair = pairs.tqh_first; pair != nullptr; pair = pair->next.tqe_next) {
    request.parameters[pair->key] = pair->value;
  }
  evhttp_clear_headers(&pairs);
  return true;
}

class EventListener final : public Listener {
 public:
  EventListener(const Access& access, Handler handler)
      : handler_(std::move(handler)), connections_(access) {}

  ~EventListener() override {
    if (!loop_thread_.joinable()) return;
    mutex_.Lock();
    stopping_ = true;
    mutex_.Unlock();
    for (std::thread& thread : job_threads_) thread.join();
    eventfd_write(wake_fd_.get(), 1);
    loop_thread_.join();
    // Only an answer frees a request whose caller has gone.
    const absl::MutexLock lock(&mutex_);
    for (const auto& [request, job] : jobs_) Send(request, {Code::kUnavailable, "stopping\n"});
    for (const auto& [request, response] : answers_) Send(request, response);
  }

  absl::Status Start(const std::string& host, uint16_t port) {
    if (!wake_fd_.is_open() || base_ == nullptr) return SystemError(errno, "cannot serve HTTP");
    TOWLINE_RETURN_IF_ERROR(connections_.LoadCertificate());
    http_.reset(CHECK_NOTNULL(evhttp_new(base_.get())));
    TOWLINE_RETURN_IF_ERROR(Bind(host, port));
    evhttp_set_max_headers_size(http_.get(), kMaxHeaderBytes);
    evhttp_set_max_body_size(http_.get(), 0);
    evhttp_set_bevcb(
        http_.get(),
        [](event_base* base, void* self) { return Self(self).connections_.Open(base); }, this);
    evhttp_set_gencb(
        http_.get(), [](evhttp_request* request, void* self) { Self(self).OnRequest(request); },
        this);

    constexpr timeval kSecond = {1, 0};
    wake_.reset(event_new(
        base_.get(), wake_fd_.get(), EV_READ | EV_PERSIST,
        [](evutil_socket_t, int16_t, void* self) { Self(self).OnWoken(); }, this));
    tick_.reset(event_new(
        base_.get(), /*fd=*/-1, EV_PERSIST,
        [](evutil_socket_t, int16_t, void* self) { Self(self).OnTick(); }, this));
    event_add(wake_.get(), /*timeout=*/nullptr);
    event_add(tick_.get(), &kSecond);

    for (std::thread& thread : job_threads_) thread = std::thread(&EventListener::RunJobs, this);
    loop_thread_ = std::thread(event_base_dispatch, base_.get());
    return absl::OkStatus();
  }

  uint16_t port() const override { return port_; }

 private:
  static EventListener& Self(void* pointer) { return *static_cast<EventListener*>(pointer); }

  absl::Status Bind(const std::string& host, uint16_t port) {
    evhttp_bound_socket* bound = evhttp_bind_socket_with_handle(http_.get(), host.c_str(), port);
    if (bound == nullptr) {
      return absl::FailedPreconditionError("it is in use, or not an address of this machine");
    }
    const int fd = evhttp_bound_socket_get_fd(bound);
    const int on = 1;
    sockaddr_in6 address{};  // An IPv4 address has its port in the same place.
    socklen_t size = sizeof(address);
    if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) != 0 ||
        getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size) != 0) {
      return SystemError(errno, "its socket");
    }
    port_ = ntohs(address.sin6_port);
    // Out of file descriptors, it would spin. It rests until the next tick instead.
    acceptor_ = evhttp_bound_socket_get_listener(bound);
    evconnlistener_set_error_cb(
        acceptor_, [](evconnlistener* acceptor, void*) { evconnlistener_disable(acceptor); });
    return absl::OkStatus();
  }

  void OnRequest(evhttp_request* raw) {
    bufferevent* connection = evhttp_connection_get_bufferevent(evhttp_request_get_connection(raw));
    connections_.OnRequest(connection);
    if ((evhttp_request_get_command(raw) & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD)) == 0) {
      return Send(raw, {Code::kMethodNotAllowed, "nothing can be changed here; use GET\n"});
    }
    const evhttp_uri* uri = evhttp_request_get_evhttp_uri(raw);
    Request request{.path = TextOrEmpty(evhttp_uri_get_path(uri)),
                    .host = TextOrEmpty(evhttp_request_get_host(raw)),
                    .authorization = TextOrEmpty(
                        evhttp_find_header(evhttp_request_get_input_headers(raw), "Authorization")),
                    .has_client_certificate = Connections::HasClientCertificate(connection)};
    if (!ReadParameters(TextOrEmpty(evhttp_uri_get_query(uri)).c_str(), request)) {
      return Send(raw, {Code::kBadRequest, "the query is not NAME=VALUE&NAME=VALUE...\n"});
    }
    std::variant<Response, Job> answer = handler_(std::move(request));
    if (const Response* response = std::get_if<Response>(&answer)) return Send(raw, *response);

    const absl::MutexLock lock(&mutex_);
    if (jobs_.size() >= kMaxWaitingJobs) {
      return Send(raw, {Code::kUnavailable,
                        absl::StrCat(kMaxWaitingJobs, " requests are waiting; try again\n")});
    }
    jobs_.emplace_back(raw, std::get<Job>(std::move(answer)));
  }

  bool HasNews() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_ || !jobs_.empty(); }

  void RunJobs() {
    const absl::MutexLock lock(&mutex_);
    for (;;) {
      mutex_.Await(absl::Condition(this, &EventListener::HasNews));
      if (stopping_) return;
      const auto [request, job] = std::move(jobs_.front());
      jobs_.pop_front();
      mutex_.Unlock();
      Response response = job();
      mutex_.Lock();
      answers_.emplace_back(request, std::move(response));
      eventfd_write(wake_fd_.get(), 1);
    }
  }

  void OnWoken() {
    eventfd_t ignored = 0;
    eventfd_read(wake_fd_.get(), &ignored);
    const absl::MutexLock lock(&mutex_);
    for (const auto& [request, response] : std::exchange(answers_, {})) Send(request, response);
    if (stopping_) event_base_loopbreak(base_.get());
  }

  void OnTick() {
    connections_.Sweep();
    evconnlistener_enable(acceptor_);
  }

  const Handler handler_;
  const FileDescriptor wake_fd_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  uint16_t port_ = 0;

  // The loop's thread has these. Each must be destroyed before those above it.
  const Owned<event_base> base_{event_base_new(), event_base_free};
  Connections connections_;
  Owned<evhttp> http_{nullptr, evhttp_free};
  Owned<event> wake_{nullptr, event_free};
  Owned<event> tick_{nullptr, event_free};
  evconnlistener* acceptor_ = nullptr;

  // A request lives until it is answered, and only the loop's thread looks into it.
  absl::Mutex mutex_;
  std::deque<std::pair<evhttp_request*, Job>> jobs_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::pair<evhttp_request*, Response>> answers_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::array<std::thread, kJobThreads> job_threads_;
  std::thread loop_thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(const std::string& host, uint16_t port,
                                                          const Access& access, Handler handler) {
  // Its warnings are about single connections, which any stranger can make.
  event_set_log_callback([](int severity, const char* message) {
    LOG_IF(ERROR, severity == EVENT_LOG_ERR) << "libevent: " << message;
  });
  auto listener = std::make_unique<EventListener>(access, std::move(handler));
  TOWLINE_RETURN_IF_ERROR(listener->Start(host, port));
  return listener;
}

}  // namespace towline::web
