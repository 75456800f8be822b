// Resuming: the local files that are part of a command, such as its script.

#ifndef TOWLINE_CLI_RESUME_SCRIPT_FILES_H_
#define TOWLINE_CLI_RESUME_SCRIPT_FILES_H_

#include <string>

#include "cli/job/job.pb.h"

namespace towline::cli {

// Where the relative paths of a job's command start from, as in client/command/file_state.h.
std::string FolderOf(const JobSpec& spec);

// Whether the file is code. No task is taken to write such a file.
bool IsProgram(const std::string& folder, const std::string& path);

// Sets JobSpec.files to the files here that the command names, and to the scripts and modules that
// those name in turn, as they are now; and JobSpec.common_folders. False means that they did not
// all fit.
bool ListFilesOfCommand(JobSpec& spec);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_RESUME_SCRIPT_FILES_H_
