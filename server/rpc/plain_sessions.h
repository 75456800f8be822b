#ifndef TOWLINE_SERVER_RPC_PLAIN_SESSIONS_H_
#define TOWLINE_SERVER_RPC_PLAIN_SESSIONS_H_

#include <memory>
#include <string>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/file.h"
#include "server/engine/engine.h"

namespace towline {

// Serves CoordinatorService.Session on a Unix socket without gRPC, to the clients of a scratch
// coordinator: gRPC's Python library takes longer over a message than all the rest of a call.
//
// A frame is the size of its payload and a status code, in four native bytes each, and then the
// payload. With the code 0 that is a message, and otherwise why the session has ended. There is no
// token, so only the owner can connect. Each connection has its threads.
class PlainSessions {
 public:
  // `engine` is used through `post` alone.
  static absl::StatusOr<std::unique_ptr<PlainSessions>> Listen(const std::string& path,
                                                               Engine& engine, Engine::Post post);

  // The engine must have stopped, and its loop must still run.
  ~PlainSessions();

 private:
  class Session;

  PlainSessions(FileDescriptor listener, Engine& engine, Engine::Post post);

  void Run();

  const FileDescriptor listener_;
  Engine& engine_;
  const Engine::Post post_;

  absl::Mutex mutex_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread acceptor_;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_RPC_PLAIN_SESSIONS_H_
