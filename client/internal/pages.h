#ifndef TOWLINE_CLIENT_INTERNAL_PAGES_H_
#define TOWLINE_CLIENT_INTERNAL_PAGES_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/internal/session.h"
#include "common/status.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::client_internal {

// Makes a call that lists something once for each page, and returns the entries of all. `request`
// is the request in `call`, and `page_of` ties the entries and the next page's token of a reply.
template <typename Info, typename Request, typename PageOf>
absl::StatusOr<std::vector<Info>> ReadPages(Session& session, const v1::Call& call,
                                            Request& request, absl::Time deadline, PageOf page_of) {
  constexpr uint32_t kPageSize = 1000;
  request.set_page_size(kPageSize);
  std::vector<Info> all;
  do {
    TOWLINE_ASSIGN_OR_RETURN(const v1::Reply reply, session.Invoke(call, deadline));
    const auto [entries, next_token] = page_of(reply);
    all.insert(all.end(), entries.begin(), entries.end());
    request.set_page_token(next_token);
  } while (!request.page_token().empty());
  return all;
}

}  // namespace towline::client_internal

#endif  // TOWLINE_CLIENT_INTERNAL_PAGES_H_
