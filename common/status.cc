#include "common/status.h"

#include <cerrno>
#include <exception>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace towline {
namespace {

absl::StatusCode CodeOf(int error_number) {
  switch (error_number) {
    case ENOENT:
      return absl::StatusCode::kNotFound;
    case EACCES:
    case EPERM:
    case EROFS:
      return absl::StatusCode::kPermissionDenied;
    case EEXIST:
      return absl::StatusCode::kAlreadyExists;
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
    case ENOMEM:
    case ENOSPC:
      return absl::StatusCode::kResourceExhausted;
    default:
      return absl::StatusCode::kFailedPrecondition;
  }
}

}  // namespace

absl::Status WithContext(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

absl::Status SystemError(int error_number, absl::string_view context) {
  return {CodeOf(error_number),
          absl::StrCat(context, ": ", std::generic_category().message(error_number))};
}

bool IsSystemError(const absl::Status& status, int error_number) {
  const absl::Status bare = SystemError(error_number, "");
  return status.code() == bare.code() && absl::EndsWith(status.message(), bare.message());
}

absl::Status CurrentException() {
  try {
    throw;
  } catch (const std::exception& exception) {
    return absl::UnknownError(absl::StrCat("it threw an exception: ", exception.what()));
  } catch (...) {
    return absl::UnknownError("it threw something that is no std::exception");
  }
}

}  // namespace towline
