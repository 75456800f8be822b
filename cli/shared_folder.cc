#include "cli/shared_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace towline::cli {
namespace {

constexpr char kLink[] = "socket";

}  // namespace

absl::StatusOr<SharedFolder> SharedFolder::Open(const std::string& path) {
  TOWLINE_ASSIGN_OR_RETURN(FileDescriptor folder, OpenFile(path, O_RDONLY | O_DIRECTORY));
  return SharedFolder(std::move(folder));
}

SharedFolder::~SharedFolder() {
  if (host_ && folder_.is_open()) unlinkat(folder_.get(), kLink, 0);
}

bool SharedFolder::TryToHost() {
  // A filesystem that cannot lock a folder leaves it to the store's own lock to keep others out.
  host_ = flock(folder_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
  if (host_) unlinkat(folder_.get(), kLink, 0);  // A host that was killed has left its link.
  return host_;
}

void SharedFolder::Announce(const Endpoint& coordinator) const {
  const std::string socket(absl::StripPrefix(coordinator.address, "unix:"));
  // On a filesystem without links the host works all the same, and has no guests.
  std::ignore = symlinkat(socket.c_str(), folder_.get(), kLink);
}

Endpoint SharedFolder::HostEndpoint() const {
  // The folder's own path can be too long for a socket. An embedded coordinator takes any token.
  return {.address = absl::StrCat("unix:/proc/self/fd/", folder_.get(), "/", kLink),
          .token = "none"};
}

}  // namespace towline::cli
