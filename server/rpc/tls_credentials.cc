#include "server/rpc/tls_credentials.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>

#include <string>
#include <type_traits>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace towline {
namespace {

// In older versions of gRPC, ServerCredentials is an interface. In newer ones it owns the core's
// credentials, of which a subclass that adds the port itself needs none.
template <typename Base>
struct WithoutCore : Base {
  WithoutCore()
    requires std::is_abstract_v<Base>
  = default;

  WithoutCore()
    requires(!std::is_abstract_v<Base>)
      : Base(nullptr) {}
};

// gRPC's C++ API can renew a certificate only by reading the files itself, unchecked. Its core can
// ask for one.
class RenewingCredentials final : public WithoutCore<grpc::ServerCredentials> {
 public:
  explicit RenewingCredentials(const Access& access) : access_(access) {}

  // The server checks tokens itself, and never calls this.
  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    const auto fetch = [](void* self, grpc_ssl_server_certificate_config** config) {
      return static_cast<RenewingCredentials*>(self)->Fetch(*config);
    };
    grpc_server_credentials* credentials = grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(
            access_.tls()->client_ca.empty()
                ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY,
            fetch, this));
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  grpc_ssl_certificate_config_reload_status Fetch(grpc_ssl_server_certificate_config*& config) {
    const absl::MutexLock lock(&mutex_);
    const std::shared_ptr<const TlsIdentity> now = access_.tls();
    if (std::exchange(fetched_, now) == now) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair pair = {now->private_key.c_str(),
                                             now->certificate_chain.c_str()};
    // gRPC aborts without roots, even if it is to ask no client for a certificate.
    const std::string& roots = now->client_ca.empty() ? now->certificate_chain : now->client_ca;
    config = grpc_ssl_server_certificate_config_create(roots.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const Access& access_;
  absl::Mutex mutex_;
  std::shared_ptr<const TlsIdentity> fetched_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> NewServerCredentials(const Access& access) {
  if (access.tls() == nullptr) return grpc::InsecureServerCredentials();
  return std::make_shared<RenewingCredentials>(access);
}

}  // namespace towline
