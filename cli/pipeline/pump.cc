#include "cli/pipeline/pump.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/sha256.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"

namespace towline::spec {
namespace {

constexpr size_t kRelayedItems = 64;
constexpr size_t kMaxQuotedLineBytes = 60;

// The end of the year 9999, as for any protobuf Timestamp. More is likely to be in another unit.
constexpr absl::Duration kLatestTimestamp = absl::Seconds(253'402'300'800);

std::optional<absl::Time> ParseTimestamp(const std::string& text) {
  if (absl::Time time; absl::ParseTime(absl::RFC3339_full, text, &time, nullptr)) {
    if (time == absl::InfinitePast() || time == absl::InfiniteFuture()) return std::nullopt;
    return time;
  }
  // Unlike a double, a duration keeps every nanosecond.
  absl::Duration since_1970;
  if (text.find_first_not_of("0123456789.") != std::string::npos ||
      !absl::ParseDuration(text + "s", &since_1970) || since_1970 >= kLatestTimestamp) {
    return std::nullopt;
  }
  return absl::UnixEpoch() + since_1970;
}

// A digest of all lines so far, which does not depend on how they were batched.
void Extend(std::string& digest, const std::string& line) {
  Sha256 hash;
  hash.Add(digest);
  hash.Add(line);
  digest = absl::BytesToHexString(hash.Finish());
}

absl::Status PumpLines(const Item& item, Pump& pump) {
  const std::string source = absl::StrCat(item.number);
  if (pump.position.source != source) pump.position = {.source = source};
  uint64_t count = 0;
  for (absl::string_view line : absl::StrSplit(item.packet->data(), '\n')) {
    absl::ConsumeSuffix(&line, "\r");
    if (line.empty() || ++count <= pump.position.packets) continue;
    Packet packet = ToPacket(line);
    if (item.packet->has_timestamp()) *packet.mutable_timestamp() = item.packet->timestamp();
    TOWLINE_RETURN_IF_ERROR(pump.Add(std::move(packet)));
    pump.position.packets = count;
  }
  return absl::OkStatus();
}

}  // namespace

Pump::Pump(Queue bookmarks, std::vector<Target> targets)
    : bookmarks_(std::move(bookmarks)),
      targets_(std::move(targets)),
      consumer_(bookmarks_.NewConsumer({.name = "pump"})) {}

absl::StatusOr<Pump::Bookmark> Pump::Open() {
  // A batch waits for room for all of it, which should come before a reader runs dry.
  for (const Target& target : targets_) {
    TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, target.queue.Info());
    max_packets_ = std::min(max_packets_, info.options().max_items() / 2);
    max_bytes_ = std::min(max_bytes_, info.options().max_bytes() / 2);
  }
  TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, bookmarks_.Info());
  if (info.put() == 0) {
    Producer first = bookmarks_.NewProducer({.name = "first"});  // Of two at once, one is a repeat.
    TOWLINE_RETURN_IF_ERROR(first.Put("0 "));
    TOWLINE_RETURN_IF_ERROR(first.Flush());
  } else if (info.waiting() + info.leased() == 0) {
    return absl::DataLossError(absl::StrCat("the bookmark in ", info.name(), " has been taken"));
  }
  TOWLINE_RETURN_IF_ERROR(TakeBookmark());
  TOWLINE_ASSIGN_OR_RETURN(const std::string text, held_->As<std::string>());
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, ' ');
  Bookmark bookmark = {.source = parts.second};
  if (absl::SimpleAtoi(parts.first, &bookmark.packets)) return bookmark;
  return absl::DataLossError(absl::StrCat("the item in ", info.name(), " is no bookmark"));
}

absl::Status Pump::TakeBookmark() {
  TOWLINE_ASSIGN_OR_RETURN(held_, consumer_.Get());
  if (held_.has_value()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(bookmarks_.name(), " was closed"));
}

absl::Status Pump::Add(const SharedPacket& packet) {
  if (packets_ > 0 && (packets_ >= max_packets_ || bytes_ + packet.size_bytes() > max_bytes_)) {
    TOWLINE_RETURN_IF_ERROR(Commit());
  }
  for (const Target& target : targets_) {
    if (target.has_gaps || !IsGap(packet)) batch_.Put(target.queue, packet);
  }
  changed_ = true;
  ++packets_;
  bytes_ += packet.size_bytes();
  return absl::OkStatus();
}

void Pump::Ack(Consumer& consumer, const Item& item) {
  batch_.Ack(consumer, item);
  changed_ = true;
}

absl::Status Pump::Commit() {
  if (!std::exchange(changed_, false)) return absl::OkStatus();
  packets_ = 0;
  bytes_ = 0;
  batch_.Ack(consumer_, *held_)
      .Put(bookmarks_, absl::StrCat(position.packets, " ", position.source));
  TOWLINE_RETURN_IF_ERROR(batch_.Commit());
  return TakeBookmark();
}

absl::Status PumpInput(Console& console, const RunOptions& options, bool timestamped, Pump& pump,
                       const std::function<void()>& on_matched) {
  TOWLINE_ASSIGN_OR_RETURN(Pump::Bookmark had, pump.Open());
  if (options.new_input) had = {};
  const auto mismatch = [&] {
    return absl::InvalidArgumentError(absl::StrCat(
        "the input does not begin with the ", had.packets, " line(s) that the run `", options.name,
        "` has had; give those again, or use --new-input to add other lines, or --fresh"));
  };
  if (had.packets == 0) on_matched();
  Pump::Bookmark& now = pump.position;
  const auto add = [&](std::string line) -> absl::Status {
    if (timestamped && absl::StripAsciiWhitespace(line).empty()) return absl::OkStatus();
    std::string digest = now.source;
    if (!options.name.empty()) Extend(digest, line);
    if (now.packets >= had.packets) {
      TOWLINE_ASSIGN_OR_RETURN(
          Packet packet, timestamped ? StampLine(std::move(line)) : ToPacket(std::move(line)));
      TOWLINE_RETURN_IF_ERROR(pump.Add(std::move(packet)));
    }
    now = {now.packets + 1, std::move(digest)};
    if (now.packets != had.packets) return absl::OkStatus();
    if (now.source != had.source) return mismatch();
    console.OnNote(absl::StrCat("resuming `", options.name, "` after line ", had.packets));
    on_matched();
    return absl::OkStatus();
  };
  absl::Status status = console.ReadInput(add, [&pump] { return pump.Commit(); });
  if (status.ok() && now.packets < had.packets) return mismatch();
  if (status.ok() || absl::IsInvalidArgument(status)) TOWLINE_RETURN_IF_ERROR(pump.Commit());
  return status;
}

absl::Status PumpQueue(Consumer& source, bool split, Pump& pump) {
  TOWLINE_ASSIGN_OR_RETURN(pump.position, pump.Open());
  while (true) {
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<Item> items, source.GetBatch(kRelayedItems));
    if (items.empty()) return absl::OkStatus();
    for (const Item& item : items) {
      if (item.failure != nullptr) return FailureToStatus(*item.failure);
      TOWLINE_RETURN_IF_ERROR(split && !IsGap(item.packet) ? PumpLines(item, pump)
                                                           : pump.Add(item.packet));
      pump.Ack(source, item);
    }
    TOWLINE_RETURN_IF_ERROR(pump.Commit());
  }
}

absl::StatusOr<Packet> StampLine(std::string line) {
  const absl::string_view text = absl::StripLeadingAsciiWhitespace(line);
  const std::optional<absl::Time> time =
      ParseTimestamp(std::string(text.substr(0, text.find_first_of(" \t,"))));
  if (!time.has_value()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the line `", ToUtf8(line, kMaxQuotedLineBytes),
                     "` does not begin with a timestamp: seconds, such as 12.25, or a time such as "
                     "2030-01-31T12:00:00Z"));
  }
  Packet packet = ToPacket(std::move(line));
  ToProto(*time, packet.mutable_timestamp());
  return packet;
}

}  // namespace towline::spec
