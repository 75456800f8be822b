#include "worker/guardian_protocol.h"

#include <spawn.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "absl/cleanup/cleanup.h"

namespace towline::internal {
namespace {

// A message of some bytes, with room for PassedFiles.
struct SocketMessage {
  SocketMessage(void* data, size_t size, bool with_files) : bytes{data, size} {
    header.msg_iov = &bytes;
    header.msg_iovlen = 1;
    if (with_files) {
      header.msg_control = control.data();
      header.msg_controllen = control.size();
    }
  }
  SocketMessage(const SocketMessage&) = delete;
  SocketMessage& operator=(const SocketMessage&) = delete;

  void Advance(size_t count) {
    bytes = {static_cast<char*>(bytes.iov_base) + count, bytes.iov_len - count};
    header.msg_control = nullptr;
    header.msg_controllen = 0;
  }

  iovec bytes;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(PassedFiles))> control = {};
  msghdr header = {};
};

}  // namespace

bool SendBytes(int socket, const void* data, size_t size, const PassedFiles* files) {
  SocketMessage message(const_cast<void*>(data), size, files != nullptr);
  if (cmsghdr* rights = CMSG_FIRSTHDR(&message.header); files != nullptr && rights != nullptr) {
    rights->cmsg_len = CMSG_LEN(sizeof(PassedFiles));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), files->data(), sizeof(PassedFiles));
  }
  while (message.bytes.iov_len > 0) {
    const ssize_t sent = sendmsg(socket, &message.header, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    message.Advance(sent);
  }
  return true;
}

bool ReceiveBytes(int socket, void* data, size_t size, ReceivedFiles* files) {
  SocketMessage message(data, size, files != nullptr);
  while (message.bytes.iov_len > 0) {
    const ssize_t received = recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC);
    if (received < 0 && errno == EINTR) continue;
    if (received <= 0) return false;
    const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    if (files != nullptr && rights != nullptr &&
        rights->cmsg_len == CMSG_LEN(sizeof(PassedFiles))) {
      PassedFiles passed;
      std::memcpy(passed.data(), CMSG_DATA(rights), sizeof(passed));
      for (size_t i = 0; i < passed.size(); ++i) (*files)[i] = FileDescriptor(passed[i]);
    }
    message.Advance(received);
  }
  return true;
}

int Spawn(const char* program, char* const* argv, char* const* environment,
          const SpawnOptions& options, pid_t& pid) {
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_t actions;
  posix_spawnattr_init(&attributes);
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  };

  // Unlike sigfillset, this includes libc's own two signals, which the child would else ignore.
  sigset_t all;
  std::memset(&all, 0xFF, sizeof(all));
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setsigmask(&attributes, options.block_signals ? &all : &none);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);

  int error = 0;
  if (options.folder >= 0) error = posix_spawn_file_actions_addfchdir_np(&actions, options.folder);
  int highest = -1;
  for (const auto& [from, to] : options.files) {
    if (error == 0) error = posix_spawn_file_actions_adddup2(&actions, from, to);
    highest = std::max(highest, to);
  }
  if (error == 0) error = posix_spawn_file_actions_addclosefrom_np(&actions, highest + 1);
  return error != 0 ? error : posix_spawnp(&pid, program, &actions, &attributes, argv, environment);
}

void RemoveTree(const std::string& folder) {
  namespace fs = std::filesystem;
  std::error_code error;
  fs::remove_all(folder, error);
  if (!error) return;

  std::error_code ignored;
  fs::permissions(folder, fs::perms::owner_all, ignored);
  for (fs::recursive_directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    if (fs::is_directory(entry->symlink_status(ignored))) {
      fs::permissions(entry->path(), fs::perms::owner_all, ignored);
    }
  }
  fs::remove_all(folder, ignored);
}

}  // namespace towline::internal
