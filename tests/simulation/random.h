#ifndef TOWLINE_TESTS_SIMULATION_RANDOM_H_
#define TOWLINE_TESTS_SIMULATION_RANDOM_H_

#include <cstdint>
#include <initializer_list>

#include "absl/time/time.h"

namespace towline::simulation {

// SplitMix64. Unlike Abseil's generators and the standard distributions, it gives the same numbers
// for a seed in every process and with every library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  // Needs `limit` > 0.
  uint64_t Below(uint64_t limit) { return Next() % limit; }

  // Both ends are included.
  int Between(int low, int high) { return low + static_cast<int>(Below(high - low + 1)); }

  bool Chance(double probability) {
    return static_cast<double>(Next() >> 11) * 0x1p-53 < probability;
  }

  // At most `longest`, and spread over two orders of magnitude below it.
  absl::Duration UpTo(absl::Duration longest) {
    const int64_t micros = absl::ToInt64Microseconds(longest) >> Below(7);
    return absl::Microseconds(Below(micros + 1));
  }

  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

 private:
  uint64_t state_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_RANDOM_H_
