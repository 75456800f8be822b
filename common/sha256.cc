#include "common/sha256.h"

#include <glog/logging.h>
#include <openssl/evp.h>

namespace towline {

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  CHECK_EQ(EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr), 1);
}

void Sha256::Add(absl::string_view data) {
  CHECK_EQ(EVP_DigestUpdate(context_.get(), data.data(), data.size()), 1);
}

std::string Sha256::Finish() {
  std::string digest(kDigestBytes, '\0');
  auto* bytes = reinterpret_cast<unsigned char*>(digest.data());
  CHECK_EQ(EVP_DigestFinal_ex(context_.get(), bytes, nullptr), 1);
  return digest;
}

}  // namespace towline
