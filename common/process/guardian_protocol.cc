#include "common/process/guardian_protocol.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <system_error>

namespace towline::internal {
namespace {

// A message of some bytes, with room for the descriptors of a program and its folder.
struct SocketMessage {
  static constexpr size_t kMaxFiles = kMaxProgramFiles + 1;

  SocketMessage(void* data, size_t size, size_t files) : bytes{data, size} {
    header.msg_iov = &bytes;
    header.msg_iovlen = 1;
    if (files > 0) {
      header.msg_control = control.data();
      header.msg_controllen = CMSG_SPACE(files * sizeof(int));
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
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxFiles * sizeof(int))> control = {};
  msghdr header = {};
};

}  // namespace

bool SendBytes(int socket, const void* data, size_t size, std::span<const int> files) {
  SocketMessage message(const_cast<void*>(data), size, files.size());
  if (cmsghdr* rights = CMSG_FIRSTHDR(&message.header); rights != nullptr) {
    rights->cmsg_len = CMSG_LEN(files.size_bytes());
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), files.data(), files.size_bytes());
  }
  while (message.bytes.iov_len > 0) {
    const ssize_t sent = sendmsg(socket, &message.header, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    message.Advance(sent);
  }
  return true;
}

bool ReceiveBytes(int socket, void* data, size_t size, std::vector<FileDescriptor>* files) {
  SocketMessage message(data, size, files == nullptr ? 0 : SocketMessage::kMaxFiles);
  while (message.bytes.iov_len > 0) {
    const ssize_t received = recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC);
    if (received < 0 && errno == EINTR) continue;
    if (received <= 0) return false;
    const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    if (files != nullptr && rights != nullptr) {
      for (size_t i = 0; CMSG_LEN(i * sizeof(int)) < rights->cmsg_len; ++i) {
        int fd = -1;
        std::memcpy(&fd, CMSG_DATA(rights) + i * sizeof(int), sizeof(int));
        files->emplace_back(fd);
      }
    }
    message.Advance(received);
  }
  return true;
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
