#include "common/net/grpc_log.h"

#include <glog/logging.h>
#include <grpcpp/version_info.h>

#include <atomic>
#include <cstdlib>
#include <string>

#include "absl/base/call_once.h"
#include "absl/strings/match.h"
#include "absl/strings/string_view.h"

// Since version 1.65, gRPC logs through a part of Abseil that Debian 12 does not have.
#if GRPC_CPP_VERSION_MAJOR > 1 || GRPC_CPP_VERSION_MINOR >= 65
#define TOWLINE_GRPC_USES_ABSL_LOG
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#else
#include <grpc/support/log.h>
#endif

namespace towline {
namespace {

std::atomic<bool> logs_handshakes = false;

void Forward(absl::string_view file, int line, bool is_error, absl::string_view message) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets it.
  static const bool verbose = std::getenv("GRPC_VERBOSITY") != nullptr;
  if (absl::EndsWith(file, "ssl_transport_security.cc") ||
      absl::EndsWith(file, "secure_endpoint.cc")) {
    if (!logs_handshakes) return;
    LOG_EVERY_T(WARNING, 60) << "a TLS connection failed: " << message;
  } else if (is_error || verbose) {
    const std::string name(file);
    google::LogMessage(name.c_str(), line, is_error ? google::GLOG_ERROR : google::GLOG_INFO)
            .stream()
        << "gRPC: " << message;
  }
}

#ifdef TOWLINE_GRPC_USES_ABSL_LOG

class Forwarder final : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    Forward(entry.source_filename(), entry.source_line(),
            entry.log_severity() >= absl::LogSeverity::kError, entry.text_message());
  }
};

void StartForwarding() {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);  // With its stack trace.
  absl::AddLogSink(new Forwarder);
}

#else

void StartForwarding() {
  gpr_set_log_function([](gpr_log_func_args* entry) {
    Forward(entry->file, entry->line, entry->severity == GPR_LOG_SEVERITY_ERROR, entry->message);
  });
}

#endif

}  // namespace

void LimitHandshakeLogs(bool of_server) {
  logs_handshakes = of_server;
  static absl::once_flag started;
  absl::call_once(started, StartForwarding);
}

}  // namespace towline
