#include "server/core/base/notices.h"

#include <nlohmann/json.hpp>

namespace towline::core {
namespace {

Notice About(const std::string& name_space, absl::string_view subject,
             const nlohmann::ordered_json& fields) {
  return {name_space, absl::StrCat(kNoticePrefix, subject),
          fields.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace)};
}

}  // namespace

Notice Notice::WorkerJoined(const std::string& name_space, const std::string& name) {
  return About(name_space, "worker.joined", {{"name", name}});
}

Notice Notice::WorkerLeft(const std::string& name_space, const std::string& name) {
  return About(name_space, "worker.left", {{"name", name}});
}

Notice Notice::GroupFinished(const std::string& name_space, const std::string& name, uint64_t id,
                             const v1::TaskCounts& ended) {
  return About(name_space, "group.finished",
               {{"name", name},
                {"id", id},
                {"succeeded", ended.succeeded()},
                {"failed", ended.failed()},
                {"cancelled", ended.cancelled()}});
}

}  // namespace towline::core
