#ifndef TOWLINE_CLI_CONNECT_SHARED_FOLDER_H_
#define TOWLINE_CLI_CONNECT_SHARED_FOLDER_H_

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/endpoint.h"
#include "common/file.h"

namespace towline::cli {

// Long enough for a `status` that has the data folder to end.
inline constexpr absl::Duration kTimeForHostToLeave = absl::Seconds(3);
inline constexpr absl::Duration kHostPollInterval = absl::Milliseconds(20);

// How several commands use one data folder. One of them, the host, runs the coordinator, and the
// others reach it through a link in the folder. When the host ends another can take its place,
// which to the clients of the rest is a restart of the coordinator.
class SharedFolder {
 public:
  // Creates the folder if it is missing.
  static absl::StatusOr<SharedFolder> Open(const std::string& path);

  SharedFolder(SharedFolder&&) = default;

  // A host gives up its place, so its coordinator must have stopped.
  ~SharedFolder();

  // Returns whether this is now the host, which it stays. It changes nothing in the folder, which
  // may yet turn out to be another machine's.
  bool TryToHost();

  // TryToHost, for as long as a host that is about to leave may take. Then it fails with InUse.
  absl::Status BecomeHost();
  absl::Status InUse() const;

  // Whether another command on this machine may have the folder open.
  bool HasCompany() const;

  // For the host: points the link to its coordinator, which must have opened the store and listen
  // on a Unix socket.
  void Announce(const Endpoint& coordinator);

  // Whoever is the host at the time of a connection. It is good while this object lives.
  Endpoint HostEndpoint() const;

 private:
  SharedFolder(std::string path, FileDescriptor folder)
      : path_(std::move(path)), folder_(std::move(folder)) {}

  std::string LinkPath() const;

  std::string path_;
  FileDescriptor folder_;
  std::string socket_;  // What this one has announced.
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_CONNECT_SHARED_FOLDER_H_
