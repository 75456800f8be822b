// The three kinds of place for blobs, behind the same functions.

#ifndef TOWLINE_SERVER_STORE_PLACES_PLACE_H_
#define TOWLINE_SERVER_STORE_PLACES_PLACE_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/store/blobs/blob_shelf.h"
#include "server/store/places/places.pb.h"

namespace towline::places {

// As the value of --blobs: the store's own shelf.
inline constexpr char kOwnShelf[] = "none";

// Returns the Place::location for a value of --blobs, if this process has what it needs to use it.
absl::StatusOr<std::string> ParseLocation(const std::string& value);

inline bool IsOwn(const Place& place) { return place.location().empty(); }
bool IsObjectStore(const Place& place);

// The folder or URL that has the blobs. For the own shelf, words for a message.
std::string PathOf(const Place& place);

// Makes a place that can then be opened.
absl::Status Create(const Place& place);

// Each opens a place of the store whose own shelf is `own`. NOT_FOUND if it is not there. See
// TakeBlobFiles for `confirm`.
absl::StatusOr<std::shared_ptr<BlobShelf>> OpenToRead(const Place& place,
                                                      std::shared_ptr<BlobShelf> own);
absl::StatusOr<std::shared_ptr<BlobShelf>> Take(const Place& place, std::shared_ptr<BlobShelf> own,
                                                bool sync,
                                                absl::FunctionRef<absl::Status()> confirm);

// Deletes a place with all its blobs. It may be missing.
absl::Status Remove(const Place& place, std::shared_ptr<BlobShelf> own,
                    absl::FunctionRef<absl::Status()> confirm);

// As BlobShelf::List, but without the entries that an own shelf keeps for an object store.
absl::StatusOr<std::vector<v1::BlobRef>> ListBlobs(BlobShelf& shelf);

absl::Status EraseBlobs(BlobShelf& shelf);

// DATA_LOSS if the blob does not match its digest, and NOT_FOUND if the source lacks it. No fault
// of the target has either code.
absl::Status CopyBlob(const v1::BlobRef& blob, BlobShelf& source, BlobShelf& target);

}  // namespace towline::places

#endif  // TOWLINE_SERVER_STORE_PLACES_PLACE_H_
