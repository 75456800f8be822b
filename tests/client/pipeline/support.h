#ifndef TOWLINE_TESTS_CLIENT_PIPELINE_SUPPORT_H_
#define TOWLINE_TESTS_CLIENT_PIPELINE_SUPPORT_H_

#include <glog/logging.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "client/pipeline/pipeline.h"
#include "tests/client/queue/homes.h"

namespace towline::pipeline {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace ::towline::testing;
using Texts = std::vector<std::string>;

inline Output Forward(const Inputs& inputs) { return inputs[0]; }

inline int64_t NumberIn(const Inputs& inputs) { return inputs[0].As<int64_t>().value(); }

// A source of 0 to count - 1.
inline Step CountTo(int64_t count) {
  return [count, next = int64_t{0}](const Inputs&) mutable -> Output {
    if (next == count) return Output::End();
    return next++;
  };
}

// A number that is also its own timestamp.
inline Packet At(int64_t seconds) {
  Packet packet = ToPacket(seconds);
  packet.mutable_timestamp()->set_seconds(seconds);
  return packet;
}

// "3 -" for a pass with 3 from its first input and nothing from its second.
inline std::string Show(const Inputs& inputs) {
  std::string text;
  for (size_t i = 0; i < inputs.size(); ++i) {
    absl::StrAppend(&text, i == 0 ? "" : " ", inputs[i] ? inputs[i]->data() : "-");
  }
  return text;
}

inline Texts DrainTexts(const Queue& queue) {
  Texts texts;
  for (const Item& item : DrainItems(queue)) texts.push_back(item.As<std::string>().value());
  return texts;
}

// Spins a module on a thread of its own, and stops it at the end of the scope.
class Spinning {
 public:
  explicit Spinning(Module& module)
      : module_(module), spin_(InBackground([&module] { return module.Spin(); })) {}
  ~Spinning() { module_.Stop(); }

  // Waits for its end.
  absl::Status Join() {
    EXPECT_FALSE(spin_.get());
    return module_.status();
  }

 private:
  Module& module_;
  std::future<bool> spin_;
};

// Counts the log lines that contain a text.
class LogCount final : public google::LogSink {
 public:
  explicit LogCount(std::string text) : text_(std::move(text)) { google::AddLogSink(this); }
  ~LogCount() override { google::RemoveLogSink(this); }

  int lines() const { return lines_; }

 private:
  using LogSink::send;
  void send(google::LogSeverity /*severity*/, const char* /*path*/, const char* /*file*/,
            int /*line*/, const google::LogMessageTime& /*time*/, const char* message,
            size_t size) override {
    if (absl::StrContains({message, size}, text_)) ++lines_;
  }

  const std::string text_;
  std::atomic<int> lines_ = 0;
};

}  // namespace towline::pipeline

#endif  // TOWLINE_TESTS_CLIENT_PIPELINE_SUPPORT_H_
