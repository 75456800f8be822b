#include "cli/connect/shared_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "cli/shell/signals.h"
#include "common/status.h"

namespace towline::cli {

absl::StatusOr<SharedFolder> SharedFolder::Open(const std::string& path) {
  TOWLINE_RETURN_IF_ERROR(WithContext(CreateFolder(path), "cannot use the data folder " + path));
  TOWLINE_ASSIGN_OR_RETURN(FileDescriptor folder, OpenFile(path, O_RDONLY | O_DIRECTORY));
  // A lock of this kind does not meet the host's. HasCompany looks for it.
  struct flock presence = {.l_type = F_RDLCK};
  fcntl(folder.get(), F_OFD_SETLK, &presence);
  return SharedFolder(path, std::move(folder));
}

SharedFolder::~SharedFolder() {
  if (socket_.empty() || !folder_.is_open()) return;
  // A host on another machine may have put its own link there by now.
  std::error_code ignored;
  if (std::filesystem::read_symlink(LinkPath(), ignored) == socket_) unlink(LinkPath().c_str());
}

bool SharedFolder::TryToHost() {
  // A filesystem that cannot lock a folder leaves it to the store to keep others out.
  return flock(folder_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

absl::Status SharedFolder::BecomeHost() {
  const absl::Time deadline = absl::Now() + kTimeForHostToLeave;
  while (!TryToHost()) {
    if (absl::Now() >= deadline || CaughtSignal() != 0) return InUse();
    absl::SleepFor(kHostPollInterval);
  }
  return absl::OkStatus();
}

absl::Status SharedFolder::InUse() const {
  return absl::FailedPreconditionError(
      absl::StrCat("another towline is using the data folder ", path_,
                   "; wait for it to end, or choose another folder"));
}

bool SharedFolder::HasCompany() const {
  struct flock other = {.l_type = F_WRLCK};
  return fcntl(folder_.get(), F_OFD_GETLK, &other) != 0 || other.l_type != F_UNLCK;
}

void SharedFolder::Announce(const Endpoint& coordinator) {
  socket_ = std::string(absl::StripPrefix(coordinator.address, "unix:"));
  unlink(LinkPath().c_str());  // A host that was killed has left its link.
  // On a filesystem without links the host works all the same, and has no guests.
  std::ignore = symlink(socket_.c_str(), LinkPath().c_str());
}

Endpoint SharedFolder::HostEndpoint() const {
  // An embedded coordinator takes any token.
  return {.address = "unix:" + LinkPath(), .token = "none"};
}

// The folder's own path can be too long for a socket.
std::string SharedFolder::LinkPath() const {
  return absl::StrCat("/proc/self/fd/", folder_.get(), "/socket");
}

}  // namespace towline::cli
