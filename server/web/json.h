#ifndef TOWLINE_SERVER_WEB_JSON_H_
#define TOWLINE_SERVER_WEB_JSON_H_

#include <concepts>
#include <functional>
#include <initializer_list>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "common/text.h"
#include "google/protobuf/message.h"
#include "google/protobuf/util/json_util.h"
#include "google/protobuf/wrappers.pb.h"

namespace towline::web {

// A JSON value, already encoded. It puts protobuf's JSON and other values together.
class Json {
 public:
  using Members = std::initializer_list<std::pair<absl::string_view, Json>>;

  Json() = default;  // null

  // NOLINTBEGIN(google-explicit-constructor): a value stands for itself.
  template <std::integral T>
  Json(T number) : text_(absl::StrCat(number)) {}
  Json(double number) : text_(absl::StrCat(number)) {}

  // Bytes that are not UTF-8 become "?".
  Json(const std::string& text) {
    google::protobuf::StringValue value;
    value.set_value(ToUtf8(text, std::string::npos));
    *this = value;
  }

  // Fields have the names of the .proto, and 64-bit numbers are strings.
  template <std::derived_from<google::protobuf::Message> Message>
  Json(const Message& message) {
    google::protobuf::util::JsonPrintOptions options;
    options.always_print_primitive_fields = true;
    options.preserve_proto_field_names = true;
    std::string text;
    if (google::protobuf::util::MessageToJsonString(message, &text, options).ok()) {
      text_ = std::move(text);
    }
  }
  // NOLINTEND(google-explicit-constructor)

  // The names must need no escaping.
  static Json Object(Members members) {
    return Join("{", members, "}", [](const auto& member) {
      return absl::StrCat("\"", member.first, "\":", member.second.text_);
    });
  }

  template <typename Range, typename Convert = std::identity>
  static Json Array(const Range& range, Convert convert = {}) {
    return Join("[", range, "]", [&](const auto& item) { return Json(convert(item)).text_; });
  }

  const std::string& text() const { return text_; }

 private:
  template <typename Range, typename Encode>
  static Json Join(const char* open, const Range& range, const char* close, Encode encode) {
    const auto append = [&](std::string* out, const auto& item) { out->append(encode(item)); };
    Json json;
    json.text_ = absl::StrCat(open, absl::StrJoin(range, ",", append), close);
    return json;
  }

  std::string text_ = "null";
};

}  // namespace towline::web

#endif  // TOWLINE_SERVER_WEB_JSON_H_
