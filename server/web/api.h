#ifndef TOWLINE_SERVER_WEB_API_H_
#define TOWLINE_SERVER_WEB_API_H_

#include "absl/status/statusor.h"
#include "server/engine/engine_view.h"
#include "server/web/http.h"
#include "server/web/pulse.h"

namespace towline::web {

// What the dashboard's pages ask for. Nobody else should rely on it. Each method waits for the
// loop, takes the parameters that it names, and but for Status also `namespace`. `page` is the
// `next_page_token` of an earlier answer. Thread-safe.
class Api {
 public:
  Api(EngineView& engine, const Pulse& pulse) : engine_(engine), pulse_(pulse) {}

  absl::StatusOr<Json> Status(const Request& request) const;
  absl::StatusOr<Json> Overview(const Request& request) const;  // span
  absl::StatusOr<Json> Groups(const Request& request) const;    // name, failed, size, page
  absl::StatusOr<Json> Group(const Request& request) const;     // id, page
  absl::StatusOr<Json> Task(const Request& request) const;      // id, index, brief
  absl::StatusOr<Json> Workers(const Request& request) const;   // size, page
  absl::StatusOr<Json> Queues(const Request& request) const;    // size, page
  absl::StatusOr<Json> Topics(const Request& request) const;    // size, page

 private:
  EngineView& engine_;
  const Pulse& pulse_;
};

}  // namespace towline::web

#endif  // TOWLINE_SERVER_WEB_API_H_
