// What all benchmarks share: their inputs, their timing and their figures.

#ifndef TOWLINE_BENCH_MEASURE_H_
#define TOWLINE_BENCH_MEASURE_H_

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "common/status.h"

namespace towline::bench {

inline constexpr size_t kSmallBytes = 16;
inline constexpr double kBytesPerMegabyte = 1e6;

struct Figure {
  std::string key;  // In JSON. It ends with the unit.
  std::string label;
  double value = 0;
  std::string unit;

  // If it is to be compared: the key of the other figure, and this one's ratio to it.
  std::string baseline;
  double ratio = 0;
};

struct Settings {
  // An empty folder on the disk that is to be measured.
  std::string folder;

  // Multiplies the number of tasks, and how long an idle cluster is watched.
  double size = 1;

  // Takes each figure as soon as it is known. An error ends the run.
  std::function<absl::Status(const Figure&)> report;

  size_t Scaled(size_t count) const {
    return std::max<size_t>(2, static_cast<size_t>(static_cast<double>(count) * size));
  }
};

// Returns an input that no other index has. Needs `bytes` > 8.
inline std::string Payload(uint64_t index, size_t bytes) {
  std::string payload(bytes, 'x');
  std::memcpy(payload.data(), &index, sizeof(index));
  return payload;
}

// Every result of every benchmark goes through this.
inline absl::Status Verify(absl::string_view output, uint64_t index, size_t bytes) {
  if (output.size() == bytes && std::memcmp(output.data(), &index, sizeof(index)) == 0 &&
      output[sizeof(index)] == 'x' &&
      std::memcmp(&output[sizeof(index)], &output[sizeof(index)] + 1, bytes - sizeof(index) - 1) ==
          0) {
    return absl::OkStatus();
  }
  return absl::DataLossError(absl::StrCat("item ", index, " came back wrong"));
}

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Needs at least one value.
inline double Median(std::vector<double> values) {
  const auto middle = values.begin() + static_cast<ptrdiff_t>(values.size() / 2);
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

// Returns the median time of `runs` calls.
inline absl::StatusOr<double> MedianSeconds(size_t runs, absl::FunctionRef<absl::Status()> run) {
  std::vector<double> seconds;
  while (seconds.size() < runs) {
    const Stopwatch stopwatch;
    TOWLINE_RETURN_IF_ERROR(run());
    seconds.push_back(stopwatch.seconds());
  }
  return Median(std::move(seconds));
}

}  // namespace towline::bench

#endif  // TOWLINE_BENCH_MEASURE_H_
