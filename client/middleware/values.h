// Codecs for the values that middleware.proto specifies beyond those of client/codec.h.

#ifndef TOWLINE_CLIENT_MIDDLEWARE_VALUES_H_
#define TOWLINE_CLIENT_MIDDLEWARE_VALUES_H_

#include <array>
#include <charconv>
#include <concepts>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "client/codec.h"
#include "common/status.h"

namespace towline {

namespace codec_internal {

inline absl::Status NotA(absl::string_view expected, const Packet& packet) {
  constexpr size_t kShownBytes = 40;
  return absl::InvalidArgumentError(
      absl::StrCat("expected ", expected, ", but the packet holds \"",
                   absl::CHexEscape(packet.data().substr(0, kShownBytes)), "\""));
}

}  // namespace codec_internal

template <std::floating_point T>
struct Codec<T> {
  static void Write(T value, Packet& out) {
    std::array<char, 32> text;
    const double wide = value;  // A float's own shortest text would read as another double.
    const char* end = std::to_chars(text.data(), text.data() + text.size(), wide).ptr;
    out.mutable_data()->assign(text.data(), end - text.data());
  }

  static absl::StatusOr<T> Read(Packet& packet) {
    const char* end = packet.data().data() + packet.data().size();
    double value = 0;
    const std::from_chars_result read = std::from_chars(packet.data().data(), end, value);
    if (read.ec == std::errc() && read.ptr == end) return static_cast<T>(value);
    return codec_internal::NotA("a real number", packet);
  }
};

template <>
struct Codec<bool> {
  static void Write(bool value, Packet& out) { out.set_data(value ? "true" : "false"); }

  static absl::StatusOr<bool> Read(Packet& packet) {
    if (packet.data() == "true" || packet.data() == "false") return packet.data() == "true";
    return codec_internal::NotA("true or false", packet);
  }
};

// A list costs a packet for each item. A message with a repeated field suits a long one better.
template <Encodable T>
struct Codec<std::vector<T>> {
  static void Write(const std::vector<T>& values, Packet& out) {
    v1::Arguments list;
    for (const T& value : values) ToPacket(value, *list.add_positional());
    codec_internal::WriteMessage(list, out);
  }

  static absl::StatusOr<std::vector<T>> Read(Packet& packet) {
    if (packet.type().empty()) return codec_internal::NotA("a list", packet);
    v1::Arguments list;
    TOWLINE_RETURN_IF_ERROR(codec_internal::ReadMessage(packet, list));
    std::vector<T> values;
    values.reserve(list.positional_size());
    for (Packet& item : *list.mutable_positional()) {
      TOWLINE_ASSIGN_OR_RETURN(T value, Codec<T>::Read(item));
      values.push_back(std::move(value));
    }
    return values;
  }
};

}  // namespace towline

#endif  // TOWLINE_CLIENT_MIDDLEWARE_VALUES_H_
