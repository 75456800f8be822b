#ifndef TOWLINE_CLI_PRINTER_H_
#define TOWLINE_CLI_PRINTER_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "cli/flags.h"
#include "client/blobs.h"
#include "client/options.h"
#include "client/result.h"

namespace towline::cli {

// The flags that `map` and `wait` share.
struct OutputFlags {
  void Declare(Flags& flags);

  Order order() const { return unordered ? Order::kCompletion : Order::kIndex; }

  bool unordered = false;
  bool json = false;
  bool nul = false;
  bool progress = true;
};

// Writes results out, one whole result after another, and names the failures on stderr. Outputs
// that are blobs pass through bounded memory, except as JSON. Not thread-safe.
class Printer {
 public:
  // `blobs` must outlive it.
  Printer(const OutputFlags& flags, Blobs& blobs) : flags_(flags), blobs_(blobs) {}

  // `item` is the task's input, or null if that is not known.
  absl::Status Add(const Result<>& result, const std::string* item);

  // A packet's bytes: as they are, or ended by NUL or by a newline that they lack.
  absl::Status AddData(const Packet& packet);
  absl::Status AddLine(const Packet& packet);

  absl::Status Write(absl::string_view bytes);
  absl::Status Flush();

  // Sums up the failures on stderr, if there were any, and returns the exit status.
  int Conclude() const;

 private:
  absl::Status AddJson(const Result<>& result, const Packet& output, const std::string* item);
  absl::Status AddPlain(const Result<>& result, const Packet& output);
  absl::Status ReadData(const Packet& packet, Blobs::Sink sink);

  const OutputFlags flags_;
  Blobs& blobs_;
  std::string buffer_;
  uint64_t total_ = 0;
  uint64_t failed_ = 0;
  uint64_t cancelled_ = 0;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_PRINTER_H_
