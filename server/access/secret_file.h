// Files for their owner alone, which appear whole or not at all.

#ifndef TOWLINE_SERVER_ACCESS_SECRET_FILE_H_
#define TOWLINE_SERVER_ACCESS_SECRET_FILE_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace towline {

// Makes the file and its folder unless it is there. Of two processes that try at once, one wins.
absl::Status EnsureSecretFile(const std::string& path, absl::FunctionRef<std::string()> content);

// Writes nothing if the file has this content already, so its folder may then be read-only.
absl::Status ReplaceSecretFile(const std::string& path, absl::string_view content);

}  // namespace towline

#endif  // TOWLINE_SERVER_ACCESS_SECRET_FILE_H_
