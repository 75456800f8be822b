#include "server/access/access.h"

#include <glog/logging.h>
#include <openssl/crypto.h>

#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "common/endpoint.h"
#include "common/net/pem.h"
#include "common/status.h"
#include "server/access/credentials.h"
#include "server/access/secret_file.h"
#include "server/access/tokens.h"
#include "server/access/watched_files.h"

namespace towline {
namespace {

using Texts = WatchedFiles::Texts;

constexpr absl::Duration kPollInterval = absl::Milliseconds(400);

// From this long before the certificate expires, a warning comes each day.
constexpr absl::Duration kExpiryNotice = absl::Hours(7 * 24);

absl::Status Validate(const AccessOptions& options, const std::string& listen) {
  const bool automatic = !options.credentials_folder.empty();
  const bool given = !options.tls_cert.empty();
  const char* problem = nullptr;
  if (given == options.tls_key.empty()) {
    problem = "give both --tls-cert and --tls-key, or neither";
  } else if (given && automatic) {
    problem = "give --tls-auto or --tls-cert, not both";
  } else if (!given && !automatic && !options.tls_client_ca.empty()) {
    problem = "--tls-client-ca needs --tls-auto, or --tls-cert and --tls-key";
  } else if (!automatic && !(options.advertise.empty() && options.worker_join_file.empty())) {
    problem = "--advertise and --worker-join are about join files, so they need --tls-auto";
  } else if ((given || automatic) && IsUnixSocket(listen)) {
    problem = "a Unix socket takes no TLS: the permissions of its folder guard it";
  }
  return problem == nullptr ? CheckListener(listen, /*may_be_remote=*/true)
                            : absl::InvalidArgumentError(problem);
}

class FileAccess final : public Access {
 public:
  explicit FileAccess(AccessOptions options) : options_(std::move(options)) {}

  ~FileAccess() override {
    stopping_.Notify();
    if (watcher_.joinable()) watcher_.join();
  }

  absl::Status Load(const std::string& token, const std::string& listen) {
    if (!token.empty()) fixed_token_.emplace_back(Role::kAdmin, token);
    if (!options_.credentials_folder.empty()) {
      TOWLINE_ASSIGN_OR_RETURN(folder_, CredentialsFolder::Open(options_, listen));
      SetTls(folder_->identity());
    }
    if (const std::string& path = options_.token_file; !path.empty()) {
      TOWLINE_RETURN_IF_ERROR(EnsureSecretFile(path, NewTokenFile));
      token_files_.emplace_back("token file", Texts{path},
                                [this](const Texts& texts) { return ApplySingleToken(texts[0]); });
    }
    if (const std::string& path = options_.role_tokens_file; !path.empty()) {
      TOWLINE_RETURN_IF_ERROR(EnsureSecretFile(path, NewRoleTokensFile));
      token_files_.emplace_back("role tokens", Texts{path},
                                [this](const Texts& texts) { return ApplyRoleTokens(texts[0]); });
    }
    if (!options_.tls_cert.empty()) {
      tls_files_.emplace_back("certificate and key", Texts{options_.tls_cert, options_.tls_key},
                              [this](const Texts& texts) { return ApplyKeyPair(texts); });
    }
    if (!options_.tls_client_ca.empty()) {
      tls_files_.emplace_back("client CA file", Texts{options_.tls_client_ca},
                              [this](const Texts& texts) { return ApplyClientCa(texts[0]); });
    }
    for (WatchedFiles& files : token_files_) TOWLINE_RETURN_IF_ERROR(files.Load());
    for (WatchedFiles& files : tls_files_) TOWLINE_RETURN_IF_ERROR(files.Load());
    WarnOfExpiry();
    return absl::OkStatus();
  }

  absl::StatusOr<Role> Authenticate(absl::string_view authorization) const override {
    if (fixed_token_.empty() && token_files_.empty()) return Role::kAdmin;
    constexpr absl::string_view kScheme = "Bearer ";
    if (!absl::StartsWithIgnoreCase(authorization, kScheme)) return Refuse("a token is required");
    const Token given(
        Role::kReadOnly,
        std::string(absl::StripAsciiWhitespace(authorization.substr(kScheme.size()))));
    std::optional<Role> role;
    const absl::ReaderMutexLock lock(&mutex_);
    // A token that is listed with a role has that role, even if it is the single token too.
    for (const Tokens* tokens : {&fixed_token_, &single_token_, &role_tokens_}) {
      for (const Token& token : *tokens) {
        if (CRYPTO_memcmp(token.digest.data(), given.digest.data(), given.digest.size()) == 0) {
          role = token.role;
        }
      }
    }
    if (!role.has_value()) return Refuse("the token is wrong");
    return *role;
  }

  std::shared_ptr<const TlsIdentity> tls() const override {
    const absl::ReaderMutexLock lock(&mutex_);
    return tls_;
  }

  absl::StatusOr<std::string> Advertise(const std::string& address) override {
    if (!folder_.has_value()) return address;
    std::string advertised = folder_->AddressFor(address);
    {
      const absl::MutexLock lock(&mutex_);
      advertised_ = advertised;
    }
    TOWLINE_RETURN_IF_ERROR(WriteJoinFiles());
    return advertised;
  }

  void Watch(std::function<void()> on_tokens_changed) override {
    if (token_files_.empty() && tls_files_.empty()) return;
    watcher_ = std::thread([this, on_tokens_changed = std::move(on_tokens_changed)] {
      while (!stopping_.WaitForNotificationWithTimeout(kPollInterval)) {
        for (WatchedFiles& files : token_files_) {
          if (!files.Poll()) continue;
          const absl::Status written = WriteJoinFiles();
          LOG_IF(WARNING, !written.ok()) << "the join files are out of date: " << written.message();
          on_tokens_changed();
        }
        for (WatchedFiles& files : tls_files_) files.Poll();
        WarnOfExpiry();
      }
    });
  }

 private:
  static absl::Status Refuse(absl::string_view why) {
    return absl::UnauthenticatedError(absl::StrCat(
        why,
        "; pass the coordinator's token file with --token-file or TOWLINE_TOKEN_FILE, or a current "
        "join file with --join, or send the metadata `authorization: Bearer TOKEN`"));
  }

  absl::Status ApplySingleToken(const std::string& text) {
    const std::string& path = options_.token_file;
    TOWLINE_ASSIGN_OR_RETURN(std::string secret, CleanToken(text, "the token file " + path));
    const absl::MutexLock lock(&mutex_);
    return Replace(single_token_, {Token(Role::kAdmin, std::move(secret))}, path);
  }

  absl::Status ApplyRoleTokens(const std::string& text) {
    TOWLINE_ASSIGN_OR_RETURN(Tokens tokens, ParseRoleTokens(text, options_.role_tokens_file));
    const absl::MutexLock lock(&mutex_);
    return Replace(role_tokens_, std::move(tokens), options_.role_tokens_file);
  }

  static absl::Status Replace(Tokens& tokens, Tokens fresh, const std::string& path) {
    if (!tokens.empty()) TOWLINE_RETURN_IF_ERROR(CheckSuccessors(tokens, fresh, path));
    tokens = std::move(fresh);
    return absl::OkStatus();
  }

  absl::Status ApplyKeyPair(const Texts& texts) {
    TOWLINE_ASSIGN_OR_RETURN(
        const KeyPair pair, ParseKeyPair(texts[0], "the certificate " + options_.tls_cert, texts[1],
                                         "the key " + options_.tls_key));
    SetTls({texts[0], texts[1], tls() == nullptr ? "" : tls()->client_ca});
    expiry_ = pair.expiry;
    next_warning_ = expiry_ - kExpiryNotice;
    return absl::OkStatus();
  }

  absl::Status ApplyClientCa(const std::string& text) {
    TOWLINE_RETURN_IF_ERROR(
        ParseCertificates(text, "the client CA file " + options_.tls_client_ca).status());
    SetTls({tls()->certificate_chain, tls()->private_key, text});
    return absl::OkStatus();
  }

  void SetTls(TlsIdentity identity) {
    const absl::MutexLock lock(&mutex_);
    tls_ = std::make_shared<const TlsIdentity>(std::move(identity));
  }

  void WarnOfExpiry() {
    const absl::Time now = absl::Now();
    if (now < next_warning_) return;
    next_warning_ = now + absl::Hours(24);
    LOG(WARNING) << "the certificate " << options_.tls_cert << " is valid only until "
                 << absl::FormatTime(expiry_, absl::UTCTimeZone()) << "; replace the file";
  }

  // It holds no lock while it waits for the disk, which would hold up every new call.
  absl::Status WriteJoinFiles() {
    absl::ReleasableMutexLock lock(&mutex_);
    if (advertised_.empty()) return absl::OkStatus();
    const std::string address = advertised_;
    Tokens tokens = single_token_.empty() ? fixed_token_ : single_token_;
    tokens.insert(tokens.end(), role_tokens_.begin(), role_tokens_.end());
    lock.Release();
    return folder_->Write(address, tokens);
  }

  // Load sets these. After it, only the watcher changes any.
  const AccessOptions options_;
  Tokens fixed_token_;
  std::optional<CredentialsFolder> folder_;
  std::vector<WatchedFiles> token_files_;
  std::vector<WatchedFiles> tls_files_;
  absl::Time expiry_ = absl::InfiniteFuture();
  absl::Time next_warning_ = absl::InfiniteFuture();

  mutable absl::Mutex mutex_;
  Tokens single_token_ ABSL_GUARDED_BY(mutex_);
  Tokens role_tokens_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const TlsIdentity> tls_ ABSL_GUARDED_BY(mutex_);
  std::string advertised_ ABSL_GUARDED_BY(mutex_);

  absl::Notification stopping_;
  std::thread watcher_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Access>> Access::Open(const std::string& token,
                                                     const AccessOptions& options,
                                                     const std::string& listen) {
  TOWLINE_RETURN_IF_ERROR(Validate(options, listen));
  auto access = std::make_unique<FileAccess>(options);
  TOWLINE_RETURN_IF_ERROR(access->Load(token, listen));
  return access;
}

absl::Status CheckListener(absl::string_view address, bool may_be_remote) {
  if (IsUnixSocket(address)) return absl::OkStatus();
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == absl::string_view::npos || colon == 0 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port > UINT16_MAX) {
    return absl::InvalidArgumentError(
        absl::StrCat("the address `", address, "` is neither HOST:PORT nor unix:PATH"));
  }
  if (may_be_remote || IsLoopback(HostOf(address))) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "other machines can reach ", address, ", and the token and all data would cross the network ",
      "unencrypted; pass --tls-auto, or --plaintext if you trust that network"));
}

}  // namespace towline
