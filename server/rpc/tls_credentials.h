#ifndef TOWLINE_SERVER_RPC_TLS_CREDENTIALS_H_
#define TOWLINE_SERVER_RPC_TLS_CREDENTIALS_H_

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "server/access/access.h"

namespace towline {

// Plaintext if `access` has no TLS. Otherwise each new connection gets its identity of that moment.
// `access` and the credentials must outlive the server.
std::shared_ptr<grpc::ServerCredentials> NewServerCredentials(const Access& access);

}  // namespace towline

#endif  // TOWLINE_SERVER_RPC_TLS_CREDENTIALS_H_
