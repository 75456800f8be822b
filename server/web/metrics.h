#ifndef TOWLINE_SERVER_WEB_METRICS_H_
#define TOWLINE_SERVER_WEB_METRICS_H_

#include <string>

#include "absl/time/time.h"
#include "server/engine/engine_view.h"

namespace towline::web {

inline constexpr char kMetricsType[] = "text/plain; version=0.0.4; charset=utf-8";

// Returns the metrics of docs/monitoring.md in Prometheus's text format. It waits for the loop.
std::string Scrape(EngineView& engine, absl::Time start_time);

}  // namespace towline::web

#endif  // TOWLINE_SERVER_WEB_METRICS_H_
