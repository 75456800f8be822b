// What an Executor, a host and the host's processes send each other. The Python package's
// executor/wire.py is the specification.

#ifndef TOWLINE_WORKER_PYTHON_WIRE_H_
#define TOWLINE_WORKER_PYTHON_WIRE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "towline/v1/packet.pb.h"

namespace towline::python {

inline constexpr char kHandler[] = "towline.python";

// The types of a failed task's output.
inline constexpr char kCrashedType[] = "application/x-towline-crashed";
inline constexpr char kBrokenType[] = "application/x-towline-broken";
inline constexpr char kLostType[] = "application/x-towline-lost";

// The types of the events on the output topic.
inline constexpr char kStdoutType[] = "";
inline constexpr char kStderrType[] = "application/x-towline-stderr";
inline constexpr char kNotesType[] = "application/x-towline-notes";

enum class FrameKind : uint64_t {
  kContext,
  kRun,
  kFile,
  kMissing,
  kReturned,
  kRaised,
  kBroken,
  kMessage,
  kTraceback,
  kClue,
  kStarted,
  kStopped,
  kFetch,
  kWhich,
  kDraft,
  kDependency,
  kContent,
  kFree,
  kEndpoint,
  kPark,
  kUnpark,
  kRecord,
  kPending,
  kFinish,
  kCancel,
};

// A sign that a shutdown's signal may have reached a call. Of several, the greatest says the most.
enum class Clue : uint8_t { kNone, kChildLives, kChildEnded, kSignal };

struct FrameHeader {
  FrameKind kind{};
  uint64_t number = 0;
  uint64_t payload_bytes = 0;
};

struct Frame {
  FrameKind kind{};
  uint64_t number = 0;
  std::string payload;
};

// A task that is to end with a process.
struct Bequest {
  static constexpr uint64_t kWholeGroup = UINT64_MAX;

  uint64_t group_id = 0;
  uint64_t index = 0;
};

// Cuts a stream into frames.
class FrameReader {
 public:
  // Takes bytes from the front of `data`, until that is empty or they complete a frame.
  std::optional<Frame> Take(absl::string_view& data);

  bool within_frame() const { return !header_.empty(); }

 private:
  std::string header_;
  std::string payload_;
};

enum class Role : uint32_t { kCall, kLife, kMethod, kOverlappingLife, kStop };

// What the host reads of the packet that an Executor's calls share.
struct Context {
  // `python` is the worker's version, such as "cpython-3.13".
  static absl::StatusOr<Context> Parse(const v1::Packet& shared, absl::string_view python);

  absl::Duration timeout;  // Or zero.
  absl::Duration patience;
  uint64_t max_calls = 0;  // For one process, or 0.
  uint64_t tenant = 0;     // The id of the Executor's anonymous group.
  uint64_t output_group = 0;
  uint32_t epoch = 0;
  Role role = Role::kCall;
};

// The name of a topic that belongs to a group.
std::string TopicOf(uint64_t group_id, absl::string_view name);

// What a process gets in place of a value that is a blob.
std::string WriteAddress(const v1::BlobRef& blob);
std::optional<v1::BlobRef> ReadAddress(absl::string_view address);

template <typename T>
absl::string_view BytesOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

}  // namespace towline::python

#endif  // TOWLINE_WORKER_PYTHON_WIRE_H_
