// How `towline probe` asks a worker, which listens on no port, how it is.

#ifndef TOWLINE_CLI_SUBCOMMANDS_PROBE_H_
#define TOWLINE_CLI_SUBCOMMANDS_PROBE_H_

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/shell/signals.h"
#include "common/file.h"

namespace towline::cli {

// A Unix socket that tells each caller, in one line, whether this process is ready. It reads
// nothing. Destroying it removes the socket.
class ProbeSocket {
 public:
  // Returns OK, or why the process is not ready. While it blocks, the process counts as dead.
  using Check = std::function<absl::Status()>;

  // Replaces a socket that a dead process has left at `path`, and nothing else. `check` is called
  // on a thread of this object.
  static absl::StatusOr<std::unique_ptr<ProbeSocket>> Listen(const std::string& path, Check check);

  ProbeSocket(const ProbeSocket&) = delete;
  ProbeSocket& operator=(const ProbeSocket&) = delete;
  ~ProbeSocket();

 private:
  ProbeSocket(std::string path, FileDescriptor listener, Check check);

  void Answer() const;

  const std::string path_;
  const FileDescriptor listener_;
  const Check check_;
  Latch closed_;
  std::thread thread_;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_SUBCOMMANDS_PROBE_H_
