// The layout of a data folder. OpenFolderStorage is the way to use one.

#ifndef TOWLINE_SERVER_STORE_SQLITE_DATA_FOLDER_H_
#define TOWLINE_SERVER_STORE_SQLITE_DATA_FOLDER_H_

#include <string>

namespace towline {

inline std::string DatabasePath(const std::string& folder) { return folder + "/towline.db"; }
inline std::string BlobsPath(const std::string& folder) { return folder + "/blobs"; }
inline std::string SecretsPath(const std::string& folder) { return folder + "/secrets"; }

}  // namespace towline

#endif  // TOWLINE_SERVER_STORE_SQLITE_DATA_FOLDER_H_
