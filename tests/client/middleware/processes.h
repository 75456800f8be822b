// Lets a test be its own node program: a runner starts this binary again, with only that test.
//
//   TEST_F(Teams, Example) {
//     IfNode([](Chain& chain) { EXPECT_OK(chain.Run(1)); });  // A node's process ends here.
//     EXPECT_OK(Runner(Nodes(2)).Run());
//   }

#ifndef TOWLINE_TESTS_CLIENT_MIDDLEWARE_PROCESSES_H_
#define TOWLINE_TESTS_CLIENT_MIDDLEWARE_PROCESSES_H_

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/middleware/node.h"
#include "client/middleware/runner.h"
#include "server/embedded/embedded.h"
#include "tests/client/middleware/support.h"

namespace towline::middleware {

class Teams : public ::testing::Test {
 protected:
  // In a node's process: joins, runs `body`, leaves, and exits with 1 if an expectation failed.
  static void IfNode(const std::function<void(Chain&)>& body, NodeOptions options = {}) {
    if (GetEnv(kNodeIdVariable).empty()) return;
    if (const auto node = Node::Join(std::move(options)); node.ok()) {
      body((*node)->chain());
    } else {
      ADD_FAILURE() << node.status();
    }
    std::fflush(nullptr);
    _exit(HasFailure() ? 1 : 0);
  }

  static Middleware Barrier(Chain& chain) {
    return [&chain](Context&) { return chain.Barrier(); };
  }

  Embedded& cluster() {
    if (cluster_ == nullptr) cluster_ = Embedded::Start(std::move(cluster_options_)).value();
    return *cluster_;
  }

  RunnerOptions Nodes(uint32_t size) {
    const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
    return {.team = "team",
            .size = size,
            .command = {"/proc/self/exe", "--gtest_brief=1",
                        absl::StrCat("--gtest_filter=", test.test_suite_name(), ".", test.name())},
            .endpoint = cluster().endpoint()};
  }

  // Some of the nodes.
  RunnerOptions Nodes(uint32_t size, uint32_t first_id, uint32_t count) {
    RunnerOptions options = Nodes(size);
    options.first_id = first_id;
    options.count = count;
    return options;
  }

  // A node in the test's own process.
  absl::StatusOr<std::unique_ptr<Node>> Join(uint32_t size, uint32_t id, ChainOptions chain = {}) {
    return Node::Join({.endpoint = cluster().endpoint(),
                       .team = {.name = "team", .size = size, .node_id = id},
                       .chain = std::move(chain)});
  }

  EmbeddedOptions cluster_options_ = {.run_worker = false};

 private:
  std::unique_ptr<Embedded> cluster_;
};

}  // namespace towline::middleware

#endif  // TOWLINE_TESTS_CLIENT_MIDDLEWARE_PROCESSES_H_
