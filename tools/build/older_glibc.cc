// Debian's libstdc++ calls arc4random, which is new in glibc 2.36. With a definition of our own,
// the binary also runs on 2.35, which Ubuntu 22.04 has.

#include <sys/random.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>

// NOLINTNEXTLINE(readability-identifier-naming): libc names it.
extern "C" [[gnu::visibility("hidden")]] uint32_t arc4random() noexcept {
  uint32_t value = 0;
  while (getrandom(&value, sizeof(value), 0) < 0) {
    if (errno != EINTR) std::abort();  // As glibc does: the caller expects no error.
  }
  return value;
}
