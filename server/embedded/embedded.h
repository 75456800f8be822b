// A coordinator, a worker and a client in one process.
//
//   absl::StatusOr<towline::Context> pool = towline::Context::Create({
//       .mode = towline::Mode::kEmbedded,
//       .embedded = {.setup = [](towline::Worker& worker) { return worker.Handle<...>(...); }},
//   });
//   pool->client().Map<Thumb>("resize", images);

#ifndef TOWLINE_SERVER_EMBEDDED_EMBEDDED_H_
#define TOWLINE_SERVER_EMBEDDED_EMBEDDED_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/client.h"
#include "common/endpoint.h"
#include "worker/worker.h"

namespace towline {

class Server;

struct EmbeddedOptions {
  // Where groups are kept, durably, for a later run. If it is empty, nothing outlives the pool.
  std::string data_folder;

  // Whether to take that folder from an owner on another machine that has gone silent. That one may
  // only be suspended, so a program that just looks should not.
  bool take_over = true;

  // Whether clients of the folder's last coordinator go on with this one. If not, the blobs that
  // nothing names are deleted at once.
  bool had_clients = false;

  // With false there is no worker, so nothing runs: for looking into a data folder.
  bool run_worker = true;

  // Of its `endpoint` only the namespace counts, which is the client's too. Its `slots` default to
  // the usable CPUs.
  WorkerOptions worker;

  // Registers the handlers. Called once, on the calling thread, before the worker starts.
  std::function<absl::Status(Worker&)> setup;

  // Without a data folder, `durable` is ignored and false.
  ClientOptions client;
};

// Owns a coordinator and its worker. They talk over a Unix socket in a folder that only this user
// can enter, so there is no token and no port. Thread-safe.
class Embedded {
 public:
  // Returns once the worker is connected. Fails if another coordinator is using the data folder.
  static absl::StatusOr<std::unique_ptr<Embedded>> Start(EmbeddedOptions options = {});

  Embedded(const Embedded&) = delete;
  Embedded& operator=(const Embedded&) = delete;

  // Closes, and logs an error if that has one.
  ~Embedded();

  Client& client() { return *client_; }

  // Null without `run_worker`.
  Worker* worker() { return worker_.get(); }

  // For further clients and workers on this machine.
  const Endpoint& endpoint() const { return endpoint_; }

  // Waits for the futures of client() and for the named groups that it added to, then calls Stop.
  // It does not wait past the deadline, nor for tasks that nothing here can run: the error then
  // says why they waited.
  absl::Status Close(absl::Time deadline = absl::InfiniteFuture());

  // Closes the client, stops the worker and the coordinator, and removes the private folder.
  // Running tasks are interrupted; in a data folder, those of named groups run again next time.
  // After the first, a Close or Stop does nothing.
  absl::Status Stop(absl::Time deadline = absl::InfiniteFuture()) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  Embedded();

  absl::Status Open(EmbeddedOptions options) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Drain(absl::Time deadline) ABSL_LOCKS_EXCLUDED(mutex_);

  Endpoint endpoint_;
  std::unique_ptr<Worker> worker_;
  std::optional<Client> client_;

  absl::Mutex mutex_;
  std::string private_folder_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Server> server_ ABSL_GUARDED_BY(mutex_);
};

enum class Mode : uint8_t { kEmbedded, kRemote };

struct ContextOptions {
  Mode mode = Mode::kEmbedded;

  // For kEmbedded.
  EmbeddedOptions embedded;

  // For kRemote.
  Endpoint endpoint;
  ClientOptions client;
};

// A client on a pool that it owns (embedded) or borrows (remote), so that one program runs on a
// laptop and on a cluster. Movable and thread-safe. Destroying it closes it.
class Context {
 public:
  static absl::StatusOr<Context> Create(ContextOptions options = {});

  Client& client() { return owned_ == nullptr ? *borrowed_ : owned_->client(); }

  // Drains and stops an owned pool, as Embedded::Close. Leaves a borrowed one, and the named groups
  // on it, running, as Client::Close. A second Close does nothing.
  absl::Status Close(absl::Time deadline = absl::InfiniteFuture());

 private:
  Context() = default;

  std::unique_ptr<Embedded> owned_;
  std::unique_ptr<Client> borrowed_;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_EMBEDDED_EMBEDDED_H_
