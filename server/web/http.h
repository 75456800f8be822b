// Requests and responses, free of the library that carries them.

#ifndef TOWLINE_SERVER_WEB_HTTP_H_
#define TOWLINE_SERVER_WEB_HTTP_H_

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"

namespace towline::web {

using Json = nlohmann::ordered_json;

// A GET or a HEAD. What it lacks is empty.
struct Request {
  std::string Parameter(absl::string_view name, absl::string_view if_absent = "") const {
    const auto found = parameters.find(name);
    return found == parameters.end() ? std::string(if_absent) : found->second;
  }

  std::string path;
  absl::flat_hash_map<std::string, std::string> parameters;  // Decoded.
  std::string host;                                          // Without the port.
  std::string authorization;
  bool has_client_certificate = false;  // One that the client CA has signed.
};

enum class Code : int {
  kOk = 200,
  kBadRequest = 400,
  kUnauthorized = 401,
  kForbidden = 403,
  kNotFound = 404,
  kMethodNotAllowed = 405,
  kInternalError = 500,
  kUnavailable = 503,
};

struct Response {
  Code code = Code::kOk;
  std::string body;
  const char* type = "text/plain; charset=utf-8";
};

}  // namespace towline::web

#endif  // TOWLINE_SERVER_WEB_HTTP_H_
