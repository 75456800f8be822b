#include "server/web/web_server.h"

#include <glog/logging.h>

#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <variant>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/endpoint.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "server/access/access.h"
#include "server/web/api.h"
#include "server/web/listener.h"
#include "server/web/metrics.h"
#include "server/web/pulse.h"

namespace towline {
namespace web {
namespace {

// How long the loop may be silent. Cancelling tens of millions of tasks keeps it for seconds.
constexpr absl::Duration kSilenceWhileReady = absl::Seconds(5);
constexpr absl::Duration kSilenceWhileAlive = absl::Seconds(60);

constexpr char kJsonType[] = "application/json";

struct Asset {
  absl::string_view name;
  absl::string_view content;
};

constexpr Asset kAssets[] = {
#include "server/web/dashboard.inc"
};

const char* TypeOfFile(absl::string_view name) {
  if (absl::EndsWith(name, ".html")) return "text/html; charset=utf-8";
  if (absl::EndsWith(name, ".css")) return "text/css; charset=utf-8";
  if (absl::EndsWith(name, ".svg")) return "image/svg+xml";
  CHECK(absl::EndsWith(name, ".js")) << "no media type for " << name;
  return "text/javascript; charset=utf-8";
}

Response ResponseOf(const absl::StatusOr<Json>& json) {
  if (json.ok()) {
    return {Code::kOk, json->dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace),
            kJsonType};
  }
  const absl::Status& status = json.status();
  const Code code = absl::IsInvalidArgument(status) ? Code::kBadRequest
                    : absl::IsNotFound(status)      ? Code::kNotFound
                    : absl::IsUnavailable(status)   ? Code::kUnavailable
                                                    : Code::kInternalError;
  return {code, ToUtf8(status.message(), kMaxFailureMessageBytes) + "\n"};
}

// A browser asks for a name and a password, and then sends them to this origin alone. So the token
// is in no address, history or log; nor in a cookie, which every port of the host would get.
std::string AsBearer(absl::string_view authorization) {
  constexpr absl::string_view kBasic = "Basic ";
  std::string pair;
  if (!absl::StartsWithIgnoreCase(authorization, kBasic) ||
      !absl::Base64Unescape(authorization.substr(kBasic.size()), &pair)) {
    return std::string(authorization);
  }
  const std::pair<std::string, std::string> parts = absl::StrSplit(pair, absl::MaxSplits(':', 1));
  return absl::StrCat("Bearer ", parts.second.empty() ? parts.first : parts.second);
}

bool NeedsToken(const Access& access) { return !access.Authenticate("").ok(); }

bool IsOnlyLocal(absl::string_view address) {
  // A host can be called "unix".
  return !IsUnixSocket(address) && CheckListener(address, /*may_be_remote=*/false).ok();
}

class Routes {
 public:
  Routes(const Access& access, EngineView& engine, bool only_local)
      : access_(access), only_local_(only_local), pulse_(engine), api_(engine, pulse_) {
    routes_["/healthz"] = {[this](const Request&) { return Alive(); }, Kind::kOpen};
    routes_["/readyz"] = {[this](const Request&) { return Ready(); }, Kind::kOpen};
    routes_["/metrics"] = {[&engine, start_time = absl::Now()](const Request&) {
      return Response{Code::kOk, Scrape(engine, start_time), kMetricsType};
    }};
    routes_["/api/routes"] = {[this](const Request&) {
      Json paths;
      for (const auto& [path, route] : routes_) paths.push_back(path);
      return ResponseOf(paths);
    }};
    for (const auto& [name, method] : {std::pair("status", &Api::Status),
                                       {"overview", &Api::Overview},
                                       {"groups", &Api::Groups},
                                       {"group", &Api::Group},
                                       {"task", &Api::Task},
                                       {"workers", &Api::Workers},
                                       {"queues", &Api::Queues},
                                       {"topics", &Api::Topics}}) {
      routes_[absl::StrCat("/api/", name)] = {
          [this, method](const Request& request) { return ResponseOf((api_.*method)(request)); }};
    }
    for (const Asset& asset : kAssets) {
      routes_[absl::StrCat("/", asset.name == "index.html" ? "" : asset.name)] = {
          [&asset, type = TypeOfFile(asset.name)](const Request&) {
            return Response{Code::kOk, std::string(asset.content), type};
          },
          Kind::kQuick};
    }
  }

  std::variant<Response, Listener::Job> Handle(Request request) const {
    const auto found = routes_.find(request.path);
    if (found == routes_.end() || found->second.kind != Kind::kOpen) {
      if (std::optional<Response> refusal = Refuse(request)) return *std::move(refusal);
    }
    if (found == routes_.end()) {
      return Response{Code::kNotFound, "there is no such page; /api/routes lists them\n"};
    }
    const Route& route = found->second;
    if (route.kind != Kind::kSlow) return route.answer(request);
    return [&route, request = std::move(request)] { return route.answer(request); };
  }

 private:
  // An open route is quick too, and the only kind that needs no token.
  enum class Kind : uint8_t { kSlow, kQuick, kOpen };

  struct Route {
    std::function<Response(const Request&)> answer;
    Kind kind = Kind::kSlow;
  };

  std::optional<Response> Refuse(const Request& request) const {
    const std::shared_ptr<const TlsIdentity> tls = access_.tls();
    if (tls != nullptr && !tls->client_ca.empty() && !request.has_client_certificate) {
      return Response{Code::kForbidden, "this coordinator needs a client certificate\n"};
    }
    if (!access_.Authenticate(AsBearer(request.authorization)).ok()) {
      return Response{
          Code::kUnauthorized,
          absl::StrCat(request.authorization.empty() ? "A token is needed." : "The token is wrong.",
                       " In a browser, give any user name, and a token of the coordinator as the "
                       "password. Elsewhere, send `Authorization: Bearer TOKEN`.\n")};
    }
    // With no tokens, any site that the user visits could point its own name at this port.
    if (only_local_ && !NeedsToken(access_) && !request.host.empty() &&
        !IsOnlyLocal(request.host + ":0")) {
      return Response{Code::kForbidden,
                      "with --no-auth, use the host name `localhost` or a loopback address\n"};
    }
    return std::nullopt;
  }

  Response Alive() const {
    if (pulse_.last_beat().age > kSilenceWhileAlive) return {Code::kUnavailable, "stuck\n"};
    return {Code::kOk, "ok\n"};
  }

  Response Ready() const {
    const Pulse::Beat beat = pulse_.last_beat();
    if (beat.age > kSilenceWhileReady) return {Code::kUnavailable, "busy\n"};
    if (!beat.serving) return {Code::kUnavailable, "not serving\n"};
    return {Code::kOk, "ok\n"};
  }

  const Access& access_;
  const bool only_local_;
  const Pulse pulse_;
  const Api api_;
  std::map<std::string, Route> routes_;
};

class Site final : public WebServer {
 public:
  Site(std::string listen, const Access& access, EngineView& engine)
      : listen_(std::move(listen)),
        access_(access),
        routes_(access, engine, IsOnlyLocal(listen_)) {}

  absl::Status Start(uint16_t port) {
    const auto handle = [this](Request request) { return routes_.Handle(std::move(request)); };
    TOWLINE_ASSIGN_OR_RETURN(listener_, Listener::Start(HostOf(listen_), port, access_, handle));
    return absl::OkStatus();
  }

  std::string Invitation() const override {
    return absl::StrCat("dashboard at ", access_.tls() == nullptr ? "http://" : "https://",
                        listen_.substr(0, listen_.rfind(':') + 1), listener_->port(), "/",
                        NeedsToken(access_) ? " (any user name; the password is a token)" : "");
  }

 private:
  const std::string listen_;
  const Access& access_;
  const Routes routes_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace
}  // namespace web

absl::StatusOr<std::unique_ptr<WebServer>> WebServer::Start(const WebOptions& options,
                                                            const Access& access,
                                                            EngineView& engine) {
  const std::string& listen = options.listen;
  uint32_t port = 0;
  if (IsUnixSocket(listen) || !CheckListener(listen, /*may_be_remote=*/true).ok() ||
      !absl::SimpleAtoi(listen.substr(listen.rfind(':') + 1), &port)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--http takes HOST:PORT, such as 127.0.0.1:7421, not `", listen, "`"));
  }
  TOWLINE_RETURN_IF_ERROR(
      WithContext(CheckListener(listen, options.plaintext || access.tls() != nullptr), "--http"));
  auto site = std::make_unique<web::Site>(listen, access, engine);
  TOWLINE_RETURN_IF_ERROR(WithContext(site->Start(port), "cannot serve HTTP on " + listen));
  return site;
}

}  // namespace towline
