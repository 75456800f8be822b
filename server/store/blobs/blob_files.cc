#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/sha256.h"
#include "common/status.h"
#include "common/text.h"
#include "server/store/blobs/blob_shelf.h"

namespace towline {
namespace {

// A blob comes and goes by a rename out of or into a folder of the writer's own. The next writer
// removes that folder, after which the filesystem itself refuses both.
class BlobFiles final : public BlobShelf {
 public:
  BlobFiles(std::string folder, bool sync)
      : folder_(std::move(folder)),
        own_folder_(absl::StrCat(folder_, "/uploads/", RandomId())),
        sync_(sync) {}

  absl::Status Take() {
    const std::string uploads = std::filesystem::path(own_folder_).parent_path();
    TOWLINE_RETURN_IF_ERROR(RemoveFolder(uploads));
    TOWLINE_RETURN_IF_ERROR(CreateFolder(uploads));
    return MakeFolder(own_folder_);
  }

  absl::StatusOr<std::vector<v1::BlobRef>> List() override {
    std::vector<v1::BlobRef> blobs;
    std::error_code error;
    for (std::filesystem::directory_iterator file(folder_, error), end; !error && file != end;
         file.increment(error)) {
      const std::string name = file->path().filename();
      std::error_code gone;
      const uint64_t size_bytes = file->file_size(gone);
      if (gone || name.size() != 2 * Sha256::kDigestBytes ||
          !absl::c_all_of(name, absl::ascii_isxdigit)) {
        continue;
      }
      blobs.emplace_back().set_sha256(absl::HexStringToBytes(name));
      blobs.back().set_size_bytes(size_bytes);
    }
    if (error) return SystemError(error.value(), absl::StrCat("cannot list ", folder_));
    return blobs;
  }

  absl::StatusOr<std::string> Read(const v1::BlobRef& blob, uint64_t offset) override {
    TOWLINE_RETURN_IF_ERROR(Find(blob));
    TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor file, OpenFile(PathOf(blob.sha256()), O_RDONLY));
    return ReadAt(file.get(), offset,
                  std::min<uint64_t>(kBlobPieceBytes, blob.size_bytes() - offset));
  }

  absl::Status Confirm(const v1::BlobRef& blob) override {
    TOWLINE_RETURN_IF_ERROR(Find(blob));
    return sync_ ? SyncPath(folder_) : absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Draft>> Begin() override {
    std::string path = absl::StrCat(own_folder_, "/", ++drafts_begun_);
    TOWLINE_ASSIGN_OR_RETURN(FileDescriptor file, OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC));
    return std::make_unique<FileDraft>(*this, std::move(path), std::move(file));
  }

  void Erase(const std::string& digest) override {
    const std::string erased = own_folder_ + "/erased";
    if (rename(PathOf(digest).c_str(), erased.c_str()) == 0) unlink(erased.c_str());
  }

 private:
  class FileDraft final : public Draft {
   public:
    FileDraft(BlobFiles& shelf, std::string path, FileDescriptor file)
        : shelf_(shelf), path_(std::move(path)), file_(std::move(file)) {}
    ~FileDraft() override { unlink(path_.c_str()); }

    absl::Status Append(absl::string_view data) override {
      TOWLINE_RETURN_IF_ERROR(WithContext(WriteAll(file_.get(), data), path_));
      // Starts the write-back now. One sync of a gigabyte at the end would hold up the database's.
      if (shelf_.sync_) sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
      return absl::OkStatus();
    }

    absl::Status Install(const v1::BlobRef& blob) override {
      if ((shelf_.sync_ && fsync(file_.get()) != 0) ||
          rename(path_.c_str(), shelf_.PathOf(blob.sha256()).c_str()) != 0) {
        return SystemError(errno, absl::StrCat("cannot save ", path_));
      }
      return shelf_.Confirm(blob);
    }

   private:
    BlobFiles& shelf_;
    const std::string path_;
    const FileDescriptor file_;
  };

  std::string PathOf(const std::string& digest) const {
    return absl::StrCat(folder_, "/", absl::BytesToHexString(digest));
  }

  absl::Status Find(const v1::BlobRef& blob) const {
    std::error_code error;
    const uint64_t size_bytes = std::filesystem::file_size(PathOf(blob.sha256()), error);
    if (!error && size_bytes == blob.size_bytes()) return absl::OkStatus();
    return absl::NotFoundError("there is no such blob");
  }

  const std::string folder_;
  const std::string own_folder_;
  const bool sync_;
  uint64_t drafts_begun_ = 0;
};

}  // namespace

std::unique_ptr<BlobShelf> BlobFilesIn(std::string folder) {
  return std::make_unique<BlobFiles>(std::move(folder), /*sync=*/false);
}

absl::StatusOr<std::unique_ptr<BlobShelf>> TakeBlobFiles(std::string folder, bool sync) {
  auto blobs = std::make_unique<BlobFiles>(std::move(folder), sync);
  TOWLINE_RETURN_IF_ERROR(blobs->Take());
  return blobs;
}

}  // namespace towline
