#include "server/web/history.h"

#include <algorithm>

namespace towline::web {

void History::Add(int64_t time, const std::vector<core::HandlerFigures>& handlers) {
  std::map<std::string, Point> samples;
  auto before = std::exchange(counters_, {});
  for (const core::HandlerFigures& figures : handlers) {
    const std::pair key(figures.name_space, figures.handler);
    const Counters now = counters_[key] = {figures.succeeded(), figures.failed()};
    Counters& then = before[key];
    if (now.succeeded < then.succeeded || now.failed < then.failed) then = {};
    Point& sample = samples[figures.name_space];
    sample.succeeded += now.succeeded - then.succeeded;
    sample.failed += now.failed - then.failed;
    sample.most_waiting += figures.waiting;
    series_.try_emplace(figures.name_space);
  }
  if (series_.size() > 2 * core::kMaxNamedFigures) {
    std::erase_if(series_, [&](const auto& entry) { return !samples.contains(entry.first); });
  }
  const int64_t seconds = time - std::exchange(last_time_, time);
  for (auto& [name_space, series] : series_) {
    Point& sample = samples[name_space];
    sample.end_time = time;
    sample.seconds = seconds;
    Append(sample, series);
  }
}

void History::Append(const Point& sample, Series& series) {
  for (size_t span = 0; span < series.size(); ++span) {
    std::deque<Point>& points = series[span];
    const int64_t step = kSpansSeconds[span] / kPointsPerSpan;
    if (points.empty() || points.back().end_time / step != sample.end_time / step) {
      points.emplace_back();
    }
    Point& point = points.back();
    point.end_time = sample.end_time;
    point.seconds += sample.seconds;
    point.succeeded += sample.succeeded;
    point.failed += sample.failed;
    point.most_waiting = std::max(point.most_waiting, sample.most_waiting);
    while (points.front().end_time < sample.end_time - kSpansSeconds[span]) points.pop_front();
  }
}

std::vector<History::Point> History::Read(const std::string& name_space, size_t span) const {
  const auto found = series_.find(name_space);
  if (found == series_.end()) return {};
  return {found->second[span].begin(), found->second[span].end()};
}

}  // namespace towline::web
