// `backup` and `migrate`: each copies a data folder.

#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "common/endpoint.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/store/sqlite/copy.h"

namespace towline::cli {
namespace {

absl::StatusOr<int> Copy(const std::string& folder, Storage& target, const std::string& advice) {
  const absl::StatusOr<Copied> copied = CopyFolder(folder, target);
  if (absl::IsUnavailable(copied.status())) {
    return WithContext(copied.status(), "the target cannot be written");
  }
  TOWLINE_RETURN_IF_ERROR(copied.status());
  TOWLINE_RETURN_IF_ERROR(Print(absl::StrCat("copied ", Count(copied->rows, "row"), " and ",
                                             Count(copied->blobs, "blob"), ", ",
                                             (copied->bytes + kMiB - 1) / kMiB, " MiB\n")));
  Note(advice);
  return kExitOk;
}

absl::Status CheckSource(const std::string& folder) {
  if (folder.empty()) return absl::InvalidArgumentError("give the folder to copy with --data DIR");
  const absl::Status status = CheckIsDataFolder(folder);
  return absl::IsNotFound(status) ? absl::InvalidArgumentError(status.message()) : status;
}

class Backup final : public Subcommand {
 public:
  Help help() const override {
    return {
        "backup", "Copy a data folder, even while its coordinator runs", "--data DIR TARGET",
        "TARGET becomes a data folder with the state of one instant. Every checksum is checked\n"
        "on the way. To restore it, serve it. For PostgreSQL, use pg_dump.\n\n"
        "Example:\n"
        "  towline backup --data /var/lib/towline /backups/towline-monday\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("TARGET", target_, "A new folder");
    flags.Value("--data", "DIR", folder_, "The folder to copy");
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_RETURN_IF_ERROR(CheckSource(folder_));
    TOWLINE_ASSIGN_OR_RETURN(const auto target, OpenFolderStorage(target_));
    return Copy(folder_, *target, "to restore: towline serve --data " + Printable(target_));
  }

 private:
  std::string folder_;
  std::string target_;
};

class Migrate final : public Subcommand {
 public:
  Help help() const override {
    return {"migrate", "Move a data folder's state into PostgreSQL", "--data DIR --store URL",
            "Stop the folder's coordinator first. The folder is left as it is, and the database\n"
            "must hold no state of Towline. After an interruption, run it again.\n\n"
            "Example:\n"
            "  towline migrate --data /var/lib/towline --store postgresql://towline@db/towline\n"};
  }

  void Declare(Flags& flags) override {
    flags.Value("--data", "DIR", folder_, "The folder to move");
    flags.Value("--store", "URL", url_, "The database ($TOWLINE_STORE)");
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_RETURN_IF_ERROR(CheckSource(folder_));
    if (url_.empty()) url_ = GetEnv("TOWLINE_STORE");
    if (url_.empty()) return absl::InvalidArgumentError("give the database with --store URL");
    // What a running coordinator accepted from now on would be left behind.
    TOWLINE_ASSIGN_OR_RETURN(const auto lock, OpenFolderStorage(folder_));
    TOWLINE_ASSIGN_OR_RETURN(const auto target, OpenPostgresStorage(url_, "`towline migrate`"));
    return Copy(folder_, *target, "from now on, serve with --store in place of --data");
  }

 private:
  std::string folder_;
  std::string url_;
};

}  // namespace

std::unique_ptr<Subcommand> BackupSubcommand() { return std::make_unique<Backup>(); }
std::unique_ptr<Subcommand> MigrateSubcommand() { return std::make_unique<Migrate>(); }

}  // namespace towline::cli
