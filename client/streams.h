// Results, and inputs, that flow one at a time through bounded memory.

#ifndef TOWLINE_CLIENT_STREAMS_H_
#define TOWLINE_CLIENT_STREAMS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/codec.h"
#include "client/result.h"
#include "common/status.h"

namespace towline {
namespace client_internal {

// What is behind a ResultStream.
class Source {
 public:
  virtual ~Source() = default;

  // The result is valid until the next call. Its message is null at the end.
  virtual absl::StatusOr<RawResult> Next(absl::Time deadline) = 0;
  virtual bool Ready() = 0;
  virtual void Cancel() = 0;
};

// What is behind the inputs of a MapStream.
class Inlet {
 public:
  virtual ~Inlet() = default;

  // With `more`, another Push or Finish follows at once, so this input need not be sent alone.
  virtual absl::Status Push(Input input, const std::string* key, bool more) = 0;
  virtual bool Full() = 0;
  virtual void Finish() = 0;
  virtual std::optional<uint64_t> GroupId() = 0;
};

struct MapEnds {
  Inlet* inputs;  // Lives as long as `results`.
  std::unique_ptr<Source> results;
};

}  // namespace client_internal

// A sequence of results. One thread at a time may read it. It can outlive its client.
template <typename T = Packet>
class ResultStream {
 public:
  explicit ResultStream(std::unique_ptr<client_internal::Source> source)
      : source_(std::move(source)) {}

  // Waits for the next result, and returns nullopt after the last. A task that failed is a result;
  // an error is the stream's own. After DEADLINE_EXCEEDED it can be called again.
  absl::StatusOr<std::optional<Result<T>>> Next(absl::Time deadline = absl::InfiniteFuture()) {
    TOWLINE_ASSIGN_OR_RETURN(const client_internal::RawResult raw, source_->Next(deadline));
    if (raw.message == nullptr) return std::nullopt;
    return std::optional<Result<T>>(std::in_place, raw);
  }

  // Waits for all the remaining results.
  absl::StatusOr<std::vector<Result<T>>> Collect(absl::Time deadline = absl::InfiniteFuture()) {
    std::vector<Result<T>> results;
    while (true) {
      TOWLINE_ASSIGN_OR_RETURN(const client_internal::RawResult raw, source_->Next(deadline));
      if (raw.message == nullptr) return results;
      results.emplace_back(raw);
    }
  }

  // Whether Next has something at hand. If not, it is a good moment to flush output.
  bool ready() { return source_->Ready(); }

  // From any thread: makes blocked and later calls of this stream return CANCELLED. The tasks go
  // on, unless they are those of an anonymous Map. Destroying the stream does the same.
  void Cancel() { source_->Cancel(); }

 private:
  std::unique_ptr<client_internal::Source> source_;
};

// A Map whose inputs need not fit in memory, or ever end. One thread may push while another reads.
// A thread that does both must read, not push, while full().
template <typename T = Packet>
class MapStream : public ResultStream<T> {
 public:
  explicit MapStream(client_internal::MapEnds ends)
      : ResultStream<T>(std::move(ends.results)), inlet_(ends.inputs) {}

  // Adds a task, after waiting while the stream is full. Its deadline is that of the Map's options.
  absl::Status Push(Input input) { return inlet_->Push(std::move(input), nullptr, false); }

  // The same, unless the group has a task with this key: then that one's result is delivered.
  absl::Status Push(Input input, const std::string& key) {
    return inlet_->Push(std::move(input), &key, false);
  }

  // Whether Push would wait for a result to be read.
  bool full() { return inlet_->Full(); }

  // Says that there are no more inputs, so that Next can end.
  void Finish() { inlet_->Finish(); }

  // The Map's group, for GetGroup and Cancel. Nothing until its first input is accepted.
  std::optional<uint64_t> group_id() { return inlet_->GroupId(); }

 private:
  client_internal::Inlet* inlet_;
};

}  // namespace towline

#endif  // TOWLINE_CLIENT_STREAMS_H_
