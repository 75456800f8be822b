#include "server/store/blobs/blob_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <map>
#include <system_error>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "server/store/blobs/disk_room.h"

namespace towline {
namespace {

absl::StatusOr<std::vector<std::string>> NamesIn(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    names.push_back(file->path().filename());
  }
  if (error) return SystemError(error.value(), absl::StrCat("cannot list ", folder));
  return names;
}

// Makes a shortage of room, descriptors or memory UNAVAILABLE.
absl::Status AsShortage(const absl::Status& status) {
  const bool passes = absl::IsResourceExhausted(status) && !IsSystemError(status, EFBIG);
  return passes ? absl::UnavailableError(status.message()) : status;
}

absl::StatusOr<FileDescriptor> OpenOrWait(const std::string& path, int flags) {
  absl::StatusOr<FileDescriptor> file = OpenFile(path, flags);
  if (!file.ok()) return AsShortage(file.status());
  return file;
}

bool IsFileOfSize(const FileDescriptor& file, uint64_t size_bytes) {
  struct stat info = {};
  return fstat(file.get(), &info) == 0 && S_ISREG(info.st_mode) &&
         std::cmp_equal(info.st_size, size_bytes);
}

// Syncs a folder for many threads. Those that come during one sync share the next.
class FolderSyncer {
 public:
  explicit FolderSyncer(std::string folder) : folder_(std::move(folder)) {}

  absl::Status Sync() {
    const uint64_t ticket = ++tickets_;
    const absl::MutexLock lock(&mutex_);
    if (ticket <= synced_tickets_) return absl::OkStatus();
    const uint64_t covered = tickets_;
    TOWLINE_RETURN_IF_ERROR(AsShortage(SyncPath(folder_)));
    synced_tickets_ = covered;
    return absl::OkStatus();
  }

 private:
  const std::string folder_;
  std::atomic<uint64_t> tickets_ = 0;
  absl::Mutex mutex_;
  uint64_t synced_tickets_ ABSL_GUARDED_BY(mutex_) = 0;
};

// A blob comes and goes by a rename out of or into a folder of the writer's own. The next writer
// removes that folder, after which the filesystem itself refuses both.
//
//   uploads/RANDOM/          the drafts of clients
//   uploads/RANDOM/.own/     the writer's drafts, and blobs on their way out
//   uploads/RANDOM/.spares/
class BlobFiles final : public BlobShelf {
 public:
  BlobFiles(std::string folder, const BlobFileOptions& options)
      : folder_(std::move(folder)), options_(options) {}

  // A successor takes the store before it looks at `uploads`. So what is listed before a `confirm`
  // is a predecessor's, and what is made before one is seen by every successor.
  absl::Status Take(absl::FunctionRef<absl::Status()> confirm) {
    const std::string uploads = folder_ + "/uploads/";
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<std::string> predecessors, NamesIn(uploads));
    TOWLINE_RETURN_IF_ERROR(confirm());
    for (const std::string& name : predecessors) {
      // Under another name, clients add no drafts to it. Over NFS, those that they have open stay.
      const std::string gone = uploads + RandomId();
      if (rename((uploads + name).c_str(), gone.c_str()) != 0 && errno != ENOENT) {
        return SystemError(errno, absl::StrCat("cannot remove ", uploads, name));
      }
      if (!RemoveFolder(gone).ok()) TOWLINE_RETURN_IF_ERROR(RemoveFolder(gone + "/.own"));
    }
    TOWLINE_RETURN_IF_ERROR(MakeFolder(drafts_));
    TOWLINE_RETURN_IF_ERROR(MakeFolder(own_folder_));
    if (options_.scratch) TOWLINE_RETURN_IF_ERROR(MakeFolder(spares_));
    is_taken_ = true;
    return confirm();
  }

  v1::BlobStore Describe() const override {
    v1::BlobStore store;
    store.set_folder(folder_);
    store.set_drafts(drafts_);
    store.set_syncs(options_.sync);
    store.set_reserved_bytes(room_.reserved_bytes());
    store.set_spares(spares_);
    return store;
  }

  absl::StatusOr<std::vector<v1::BlobRef>> List() override {
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(folder_));
    std::vector<v1::BlobRef> blobs;
    for (const std::string& name : names) {
      if (name.size() % 2 != 0 || !absl::c_all_of(name, absl::ascii_isxdigit)) continue;
      const std::string path = absl::StrCat(folder_, "/", name);
      struct stat info = {};
      if (stat(path.c_str(), &info) != 0 && errno != ENOENT) {
        return SystemError(errno, "cannot read " + path);
      }
      if (!S_ISREG(info.st_mode)) continue;
      blobs.emplace_back().set_sha256(absl::HexStringToBytes(name));
      blobs.back().set_size_bytes(info.st_size);
    }
    return blobs;
  }

  absl::StatusOr<std::string> Read(const v1::BlobRef& blob, uint64_t offset,
                                   size_t max_bytes) override {
    TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor file, Open(blob));
    return ReadAt(file.get(), offset, std::min<uint64_t>(max_bytes, blob.size_bytes() - offset));
  }

  absl::Status Confirm(const v1::BlobRef& blob) override {
    TOWLINE_RETURN_IF_ERROR(Open(blob).status());
    return SyncFolder();
  }

  absl::StatusOr<std::unique_ptr<Draft>> Begin(std::optional<uint64_t> size_bytes) override {
    auto draft = std::make_unique<FileDraft>(*this);
    const absl::Status begun = draft->Begin(size_bytes.value_or(0));
    if (!begun.ok()) return absl::IsNotFound(begun) ? FolderIsAway() : begun;
    return draft;
  }

  absl::Status Adopt(const v1::BlobRef& blob, const std::string& draft) override {
    if (draft.empty() || draft.size() >= kMaxNameBytes || absl::StrContains(draft, '/') ||
        absl::StrContains(draft, '\0')) {
      return absl::InvalidArgumentError("`draft` must be the name of a file in BlobStore.drafts");
    }
    const std::string path = absl::StrCat(drafts_, "/", draft);
    // Over NFS, only opening it gives the size that its writer has left.
    const absl::StatusOr<FileDescriptor> file = OpenOrWait(path, kReadPlainFile);
    if (absl::IsUnavailable(file.status())) return file.status();
    if (!file.ok() || !IsFileOfSize(*file, blob.size_bytes())) return NoSuchDraft();
    const absl::Status status = MoveIn(path, blob);
    return absl::IsNotFound(status) ? NoSuchDraft() : status;
  }

  absl::Status Erase(const std::string& digest) override {
    const std::string erased = NewOwnPath();
    {
      TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor folder, OpenOrWait(folder_, O_RDONLY));
      if (flock(folder.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        return absl::UnavailableError(absl::StrCat(folder_, " is being copied"));
      }
      if (rename(PathOf(digest).c_str(), erased.c_str()) != 0) {
        if (errno == ENOENT) return absl::OkStatus();
        return AsShortage(SystemError(errno, absl::StrCat("cannot erase ", PathOf(digest))));
      }
    }
    room_.Recycle(erased);
    return absl::OkStatus();
  }

  absl::Status SyncErasures() override {
    TOWLINE_RETURN_IF_ERROR(SyncFolder());
    // Unlike a look, a change is not answered from a cache.
    if (utimensat(AT_FDCWD, own_folder_.c_str(), nullptr, 0) == 0) return absl::OkStatus();
    return FolderIsAway();
  }

  void Sweep(absl::Time now) override {
    room_.Sweep(now);
    std::map<std::string, IdleDraft> idle_drafts;
    for (std::string& name : NamesIn(drafts_).value_or(std::vector<std::string>())) {
      const std::string path = absl::StrCat(drafts_, "/", name);
      struct stat info = {};
      if (lstat(path.c_str(), &info) != 0 || S_ISDIR(info.st_mode)) continue;
      IdleDraft draft = {absl::TimeFromTimespec(info.st_mtim), now};
      if (const auto seen = idle_drafts_.find(name);
          seen != idle_drafts_.end() && seen->second.modify_time == draft.modify_time) {
        draft = seen->second;
      }
      if (now - draft.since < options_.draft_patience) {
        idle_drafts.emplace(std::move(name), draft);
      } else if (!IsLocked(path)) {
        unlink(path.c_str());
      }
    }
    idle_drafts_ = std::move(idle_drafts);
  }

 private:
  static constexpr int kReadPlainFile = O_RDONLY | O_NOFOLLOW | O_NONBLOCK;

  // The file's time is compared only with itself, since another machine's clock may have set it.
  struct IdleDraft {
    absl::Time modify_time;
    absl::Time since;
  };

  class FileDraft final : public Draft {
   public:
    explicit FileDraft(BlobFiles& shelf) : shelf_(shelf), path_(shelf.NewOwnPath()) {}

    ~FileDraft() override {
      unlink(path_.c_str());
      shelf_.room_.Unclaim(claimed_bytes_);
    }

    absl::Status Begin(uint64_t size_bytes) {
      TOWLINE_RETURN_IF_ERROR(Claim(size_bytes));
      TOWLINE_ASSIGN_OR_RETURN(file_, OpenOrWait(path_, O_WRONLY | O_CREAT | O_TRUNC));
      return absl::OkStatus();
    }

    absl::Status Append(absl::string_view data) override {
      TOWLINE_RETURN_IF_ERROR(Claim(data.size()));
      TOWLINE_RETURN_IF_ERROR(AsShortage(WithContext(WriteAll(file_.get(), data), path_)));
      shelf_.room_.Unclaim(data.size());
      claimed_bytes_ -= data.size();
      size_bytes_ += data.size();
      // Starts the write-back now. One sync of a gigabyte at the end would hold up the database's.
      if (shelf_.options_.sync) sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
      return absl::OkStatus();
    }

    absl::Status Install(const v1::BlobRef& blob) override {
      if (shelf_.options_.sync && fsync(file_.get()) != 0) {
        return AsShortage(SystemError(errno, absl::StrCat("cannot save ", path_)));
      }
      file_.Close();
      const absl::Status moved = shelf_.MoveIn(path_, blob);
      return absl::IsNotFound(moved) ? shelf_.FolderIsAway() : moved;
    }

   private:
    // Has room for the next `bytes`. Others may have used up what was claimed earlier.
    absl::Status Claim(uint64_t bytes) {
      const uint64_t more_bytes = bytes - std::min(bytes, claimed_bytes_);
      if (bytes > 0) TOWLINE_RETURN_IF_ERROR(shelf_.room_.Claim(more_bytes, size_bytes_ + bytes));
      claimed_bytes_ += more_bytes;
      return absl::OkStatus();
    }

    BlobFiles& shelf_;
    const std::string path_;
    FileDescriptor file_;
    uint64_t size_bytes_ = 0;
    uint64_t claimed_bytes_ = 0;  // Yet to be written.
  };

  static bool IsLocked(const std::string& path) {
    const absl::StatusOr<FileDescriptor> file = OpenOrWait(path, O_RDWR | O_NOFOLLOW | O_NONBLOCK);
    if (!file.ok()) return absl::IsUnavailable(file.status());
    return flock(file->get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  }

  std::string PathOf(const std::string& digest) const {
    return absl::StrCat(folder_, "/", absl::BytesToHexString(digest));
  }

  std::string NewOwnPath() { return absl::StrCat(own_folder_, "/", ++own_paths_); }

  absl::StatusOr<FileDescriptor> Open(const v1::BlobRef& blob) const {
    const std::string path = PathOf(blob.sha256());
    absl::StatusOr<FileDescriptor> file = OpenOrWait(path, kReadPlainFile);
    if (absl::IsNotFound(file.status())) {
      if (is_taken_ && access(own_folder_.c_str(), F_OK) != 0) return FolderIsAway();
      file = OpenOrWait(path, kReadPlainFile);  // The folder may have just come back.
    }
    if (!file.ok()) return absl::IsNotFound(file.status()) ? NoSuchBlob() : file.status();
    if (room_.keeps_spares()) {
      // As any reader must, lest it read a spare file that is being written over.
      struct stat opened = {};
      struct stat named = {};
      if (flock(file->get(), LOCK_SH) != 0 || fstat(file->get(), &opened) != 0) {
        return absl::UnavailableError(SystemError(errno, "cannot lock " + path).message());
      }
      if (stat(path.c_str(), &named) != 0) return NoSuchBlob();
      if (named.st_ino != opened.st_ino) return Open(blob);
    }
    if (!IsFileOfSize(*file, blob.size_bytes())) return NoSuchBlob();
    return file;
  }

  absl::Status FolderIsAway() const {
    return absl::UnavailableError(absl::StrCat(folder_, " is not mounted, or has been taken over"));
  }

  absl::Status MoveIn(const std::string& path, const v1::BlobRef& blob) {
    if (rename(path.c_str(), PathOf(blob.sha256()).c_str()) == 0) return SyncFolder();
    return AsShortage(SystemError(errno, absl::StrCat("cannot save ", path)));
  }

  absl::Status SyncFolder() { return options_.sync ? syncer_.Sync() : absl::OkStatus(); }

  const std::string folder_;
  const BlobFileOptions options_;
  const std::string drafts_ = absl::StrCat(folder_, "/uploads/", RandomId());
  const std::string own_folder_ = drafts_ + "/.own";
  const std::string spares_ = options_.scratch ? drafts_ + "/.spares" : "";

  bool is_taken_ = false;
  DiskRoom room_{folder_, spares_};
  FolderSyncer syncer_{folder_};
  std::atomic<uint64_t> own_paths_ = 0;
  std::map<std::string, IdleDraft> idle_drafts_;  // Only Sweep uses it.
};

}  // namespace

std::unique_ptr<BlobShelf> BlobFilesIn(std::string folder) {
  return std::make_unique<BlobFiles>(std::move(folder), BlobFileOptions{.sync = false});
}

absl::StatusOr<std::unique_ptr<BlobShelf>> TakeBlobFiles(
    std::string folder, const BlobFileOptions& options, absl::FunctionRef<absl::Status()> confirm) {
  TOWLINE_RETURN_IF_ERROR(CreateFolder(folder + "/uploads"));
  auto blobs = std::make_unique<BlobFiles>(std::move(folder), options);
  TOWLINE_RETURN_IF_ERROR(blobs->Take(confirm));
  return blobs;
}

absl::StatusOr<FileDescriptor> HoldBlobFiles(const std::string& folder) {
  TOWLINE_ASSIGN_OR_RETURN(FileDescriptor hold, OpenFile(folder, O_RDONLY));
  if (flock(hold.get(), LOCK_EX) != 0) return SystemError(errno, "cannot lock " + folder);
  return hold;
}

}  // namespace towline
