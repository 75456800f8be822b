// Debian's libstdc++ and libevent call these functions, which are new in glibc 2.36. With
// definitions of our own, the binary also runs on 2.35, which Ubuntu 22.04 has.

#include <sys/random.h>
#include <sys/types.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc declares them.
extern "C" [[gnu::visibility("hidden")]] void arc4random_buf(void* buffer, size_t size) noexcept {
  for (size_t filled = 0; filled < size;) {
    const ssize_t count = getrandom(static_cast<char*>(buffer) + filled, size - filled, 0);
    if (count < 0 && errno != EINTR) std::abort();  // As glibc does: the caller expects no error.
    if (count > 0) filled += count;
  }
}

extern "C" [[gnu::visibility("hidden")]] uint32_t arc4random() noexcept {
  uint32_t value = 0;
  arc4random_buf(&value, sizeof(value));
  return value;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
