#ifndef TOWLINE_SERVER_ACCESS_WATCHED_FILES_H_
#define TOWLINE_SERVER_ACCESS_WATCHED_FILES_H_

#include <glog/logging.h>

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/endpoint.h"
#include "common/status.h"

namespace towline {

// Files that take effect together. It compares their content, which unlike their times or inotify
// also works on network filesystems and through the links of a Kubernetes volume. Not thread-safe.
class WatchedFiles {
 public:
  using Texts = std::vector<std::string>;

  // Puts the texts in force, or changes nothing.
  using Apply = std::function<absl::Status(const Texts&)>;

  WatchedFiles(std::string what, std::vector<std::string> paths, Apply apply)
      : what_(std::move(what)), paths_(std::move(paths)), apply_(std::move(apply)) {}

  absl::Status Load() {
    TOWLINE_ASSIGN_OR_RETURN(applied_, Read());
    return apply_(applied_);
  }

  // Applies a change that the last call saw too, so that no writer is caught halfway. Returns
  // whether it did.
  bool Poll() {
    const absl::StatusOr<Texts> texts = Read();
    if (std::exchange(last_seen_, texts) != texts) return false;
    const bool changed = texts.ok() && *texts != applied_;
    const absl::Status status = changed ? apply_(*texts) : texts.status();
    if (std::exchange(last_status_, status) != status && !status.ok()) {
      LOG(ERROR) << "keeping the last good " << what_ << ": " << status.message();
    }
    if (!changed || !status.ok()) return false;
    applied_ = *texts;
    LOG(INFO) << "reloaded the " << what_ << " " << paths_.front();
    return true;
  }

 private:
  absl::StatusOr<Texts> Read() const {
    Texts texts;
    for (const std::string& path : paths_) {
      TOWLINE_ASSIGN_OR_RETURN(texts.emplace_back(), ReadSettingsFile(path, what_));
    }
    return texts;
  }

  std::string what_;
  std::vector<std::string> paths_;
  Apply apply_;

  Texts applied_;
  absl::StatusOr<Texts> last_seen_;
  absl::Status last_status_;
};

}  // namespace towline

#endif  // TOWLINE_SERVER_ACCESS_WATCHED_FILES_H_
