#include "server/access/authority.h"

#include <openssl/bn.h>
#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>

#include <initializer_list>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"

namespace towline {
namespace {

constexpr int kSerialBits = 127;

// Nobody is there to renew them, and a robot that has just booted can believe that it is 1970.
constexpr char kFirstValidTime[] = "19700101000000Z";
constexpr char kLastValidTime[] = "99991231235959Z";

using Extension = std::pair<int, std::string>;

bool AddExtension(X509* certificate, X509* issuer, const Extension& wanted) {
  X509V3_CTX context = {};
  X509V3_set_ctx(&context, issuer, certificate, nullptr, nullptr, 0);
  const OpenSslPtr<X509_EXTENSION, X509_EXTENSION_free> extension(
      X509V3_EXT_conf_nid(nullptr, &context, wanted.first, wanted.second.c_str()));
  return extension != nullptr && X509_add_ext(certificate, extension.get(), -1) == 1;
}

// Makes a key and its certificate, which `authority` signs, or else the key itself.
absl::StatusOr<KeyPair> Certify(const std::string& name,
                                std::initializer_list<Extension> extensions,
                                const KeyPair* authority) {
  KeyPair made;
  made.key.reset(EVP_EC_gen("P-256"));
  X509* subject = made.chain.emplace_back(X509_new()).get();
  X509* issuer = authority == nullptr ? subject : authority->chain.front().get();
  EVP_PKEY* signer = (authority == nullptr ? made : *authority).key.get();
  const OpenSslPtr<BIGNUM, BN_free> serial(BN_new());
  const bool ok =
      made.key != nullptr && X509_set_version(subject, X509_VERSION_3) == 1 &&
      BN_rand(serial.get(), kSerialBits, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) == 1 &&
      BN_to_ASN1_INTEGER(serial.get(), X509_get_serialNumber(subject)) != nullptr &&
      ASN1_TIME_set_string_X509(X509_getm_notBefore(subject), kFirstValidTime) == 1 &&
      ASN1_TIME_set_string_X509(X509_getm_notAfter(subject), kLastValidTime) == 1 &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(subject), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1,
                                 0) == 1 &&
      X509_set_issuer_name(subject, X509_get_subject_name(issuer)) == 1 &&
      X509_set_pubkey(subject, made.key.get()) == 1 &&
      absl::c_all_of(extensions,
                     [&](const Extension& each) { return AddExtension(subject, issuer, each); }) &&
      X509_sign(subject, signer, EVP_sha256()) > 0;
  if (ok) return made;
  return absl::InternalError(
      absl::StrCat("cannot make a certificate: ",
                   absl::NullSafeStringView(ERR_reason_error_string(ERR_get_error()))));
}

// The hosts that a certificate can name, in the syntax of OpenSSL's configuration.
std::string AlternativeNames(const std::vector<std::string>& hosts) {
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._-", c); };
  std::string names = absl::StrCat("DNS:", kCoordinatorName);
  for (const std::string& host : hosts) {
    const OpenSslPtr<ASN1_OCTET_STRING, ASN1_OCTET_STRING_free> ip(a2i_IPADDRESS(host.c_str()));
    if (ip != nullptr) {
      absl::StrAppend(&names, ",IP:", host);
    } else if (!host.empty() && absl::c_all_of(host, plain)) {
      absl::StrAppend(&names, ",DNS:", host);
    }
  }
  return names;
}

}  // namespace

absl::StatusOr<std::string> NewAuthority() {
  // A name of its own, so that the authorities of two clusters can be trusted side by side.
  TOWLINE_ASSIGN_OR_RETURN(const KeyPair made,
                           Certify("Towline authority " + RandomId(),
                                   {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                                    {NID_key_usage, "critical,keyCertSign"},
                                    {NID_subject_key_identifier, "hash"}},
                                   nullptr));
  return ToPem(made.key) + ToPem(made.chain.front());
}

absl::StatusOr<TlsIdentity> Issue(const KeyPair& authority, const std::vector<std::string>& hosts) {
  TOWLINE_ASSIGN_OR_RETURN(const KeyPair made,
                           Certify(kCoordinatorName,
                                   {{NID_basic_constraints, "critical,CA:FALSE"},
                                    {NID_key_usage, "critical,digitalSignature"},
                                    {NID_ext_key_usage, "serverAuth"},
                                    {NID_authority_key_identifier, "keyid"},
                                    {NID_subject_alt_name, AlternativeNames(hosts)}},
                                   &authority));
  return TlsIdentity{.certificate_chain = ToPem(made.chain.front()),
                     .private_key = ToPem(made.key)};
}

}  // namespace towline
