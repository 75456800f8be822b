#include "common/net/pem.h"

#include <glog/logging.h>
#include <openssl/err.h>
#include <openssl/pem.h>

#include <ctime>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/status.h"

namespace towline {
namespace {

using Buffer = OpenSslPtr<BIO, BIO_free>;

Buffer BufferOver(absl::string_view text) {
  return Buffer(BIO_new_mem_buf(text.empty() ? "" : text.data(), static_cast<int>(text.size())));
}

std::string TextOf(const Buffer& buffer) {
  std::string text(BIO_ctrl_pending(buffer.get()), '\0');
  BIO_read(buffer.get(), text.data(), static_cast<int>(text.size()));
  return text;
}

// OpenSSL would otherwise ask on the terminal.
int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

absl::Time TimeOf(const ASN1_TIME* time) {
  std::tm parts = {};
  ASN1_TIME_to_tm(time, &parts);
  return absl::FromTM(parts, absl::UTCTimeZone());
}

absl::Status NotValidNow(absl::string_view source, absl::string_view why, absl::Time time) {
  return absl::InvalidArgumentError(
      absl::StrCat(source, why, absl::FormatTime("%Y-%m-%d %H:%M UTC", time, absl::UTCTimeZone())));
}

}  // namespace

absl::StatusOr<std::vector<Certificate>> ParseCertificates(absl::string_view pem,
                                                           absl::string_view source) {
  const Buffer buffer = BufferOver(pem);
  std::vector<Certificate> certificates;
  while (X509* next = PEM_read_bio_X509(buffer.get(), nullptr, NoPassphrase, nullptr)) {
    certificates.emplace_back(next);
  }
  const bool at_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  ERR_clear_error();
  if (!at_end) {
    return absl::InvalidArgumentError(
        absl::StrCat(source, " has a certificate that is damaged or cut short"));
  }
  if (certificates.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(source, " has no certificate in PEM form (-----BEGIN CERTIFICATE-----)"));
  }
  return certificates;
}

absl::StatusOr<KeyPair> ParseKeyPair(absl::string_view chain_pem, absl::string_view chain_source,
                                     absl::string_view key_pem, absl::string_view key_source) {
  TOWLINE_ASSIGN_OR_RETURN(std::vector<Certificate> chain,
                           ParseCertificates(chain_pem, chain_source));
  const X509* first = chain.front().get();
  PrivateKey key(
      PEM_read_bio_PrivateKey(BufferOver(key_pem).get(), nullptr, NoPassphrase, nullptr));
  const bool matches = key != nullptr && X509_check_private_key(first, key.get()) == 1;
  ERR_clear_error();
  if (key == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat(key_source, absl::StrContains(key_pem, "ENCRYPTED")
                                     ? " has a passphrase; remove it with `openssl pkey`"
                                     : " has no whole private key in PEM form"));
  }
  if (!matches) {
    return absl::InvalidArgumentError(
        absl::StrCat(key_source, " does not match the first certificate in ", chain_source));
  }
  const absl::Time start = TimeOf(X509_get0_notBefore(first));
  const absl::Time expiry = TimeOf(X509_get0_notAfter(first));
  if (absl::Now() < start) return NotValidNow(chain_source, " is not valid before ", start);
  if (absl::Now() > expiry) return NotValidNow(chain_source, " expired on ", expiry);
  return KeyPair{std::move(chain), std::move(key), expiry};
}

std::string ToPem(const Certificate& certificate) {
  const Buffer buffer(BIO_new(BIO_s_mem()));
  CHECK_EQ(PEM_write_bio_X509(buffer.get(), certificate.get()), 1);
  return TextOf(buffer);
}

std::string ToPem(const PrivateKey& key) {
  const Buffer buffer(BIO_new(BIO_s_mem()));
  CHECK_EQ(PEM_write_bio_PrivateKey(buffer.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr),
           1);
  return TextOf(buffer);
}

}  // namespace towline
