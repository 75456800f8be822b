// Parts of packets that a person can read, taken in bounded time however large the packet is.

#ifndef TOWLINE_SERVER_WEB_EXCERPTS_H_
#define TOWLINE_SERVER_WEB_EXCERPTS_H_

#include <cstddef>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "server/web/http.h"
#include "towline/v1/blob.pb.h"
#include "towline/v1/packet.pb.h"

namespace towline::web {

// Each method returns an object, in which an excerpt is {"size": BYTES, "text": TEXT, "cut": BYTES
// THAT ARE LEFT OUT}. `text` is null for binary data. A packet that is not what it should be is
// shown as by Plain, or for a Command as null.
class Excerpts {
 public:
  using ReadBlob = std::function<absl::StatusOr<std::string>(const v1::ReadBlobRequest&)>;

  // An excerpt has up to `max_bytes`.
  Excerpts(ReadBlob read_blob, size_t max_bytes)
      : read_blob_(std::move(read_blob)), max_bytes_(max_bytes) {}

  // {"type": TEXT, "data": its beginning}
  absl::StatusOr<Json> Plain(const v1::Packet& packet) const;

  // Of a v1::Command: {"argv": [TEXT], "folder": TEXT}. Its environment may hold secrets.
  absl::StatusOr<Json> Command(const v1::Packet& packet) const;

  // Of a command's input: as Plain, of the item.
  absl::StatusOr<Json> Item(const v1::Packet& packet) const;

  // Of a v1::CommandResult: {"exit_code": N, "signal": N, "stdout": its end, "stderr": its end}.
  absl::StatusOr<Json> CommandResult(const v1::Packet& packet) const;

 private:
  const ReadBlob read_blob_;
  const size_t max_bytes_;
};

}  // namespace towline::web

#endif  // TOWLINE_SERVER_WEB_EXCERPTS_H_
