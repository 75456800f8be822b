#ifndef TOWLINE_WORKER_MACHINE_CGROUPS_H_
#define TOWLINE_WORKER_MACHINE_CGROUPS_H_

#include <filesystem>
#include <string>
#include <vector>

namespace towline::internal {

// Returns the folders of this process's control groups and their ancestors: those of version 2, and
// those of version 1 for `controller`, such as "cpu". `root` is put before every path.
std::vector<std::filesystem::path> CgroupFolders(const std::string& controller,
                                                 const std::string& root = "");

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_MACHINE_CGROUPS_H_
