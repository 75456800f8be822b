// Certificates and keys as PEM text. An error names the `source` of the text, and never quotes it.

#ifndef TOWLINE_COMMON_NET_PEM_H_
#define TOWLINE_COMMON_NET_PEM_H_

#include <openssl/evp.h>
#include <openssl/x509.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace towline {

// Owns an object of OpenSSL.
template <typename T, auto kFree>
struct OpenSslDeleter {
  void operator()(T* object) const { kFree(object); }
};
template <typename T, auto kFree>
using OpenSslPtr = std::unique_ptr<T, OpenSslDeleter<T, kFree>>;

using Certificate = OpenSslPtr<X509, X509_free>;
using PrivateKey = OpenSslPtr<EVP_PKEY, EVP_PKEY_free>;

// Returns at least one certificate. Other text between them is skipped.
absl::StatusOr<std::vector<Certificate>> ParseCertificates(absl::string_view pem,
                                                           absl::string_view source);

// A certificate, with the chain behind it, and its key.
struct KeyPair {
  std::vector<Certificate> chain;
  PrivateKey key;
  absl::Time expiry;
};

// Refuses a key that has a passphrase or is not the first certificate's, and a first certificate
// that is not valid now.
absl::StatusOr<KeyPair> ParseKeyPair(absl::string_view chain_pem, absl::string_view chain_source,
                                     absl::string_view key_pem, absl::string_view key_source);

std::string ToPem(const Certificate& certificate);
std::string ToPem(const PrivateKey& key);

}  // namespace towline

#endif  // TOWLINE_COMMON_NET_PEM_H_
