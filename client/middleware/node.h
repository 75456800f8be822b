// The parts of middleware that need a coordinator: a chain in a team, and a remote middleware.
//
//   absl::StatusOr<std::unique_ptr<Node>> node = Node::Join();  // Under `towline run`.
//   Chain& chain = (*node)->chain();
//   chain.Use(chain.HasRole("learner") ? Learn : Collect);

#ifndef TOWLINE_CLIENT_MIDDLEWARE_NODE_H_
#define TOWLINE_CLIENT_MIDDLEWARE_NODE_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/client.h"
#include "client/middleware/chain.h"
#include "client/middleware/middleware.h"
#include "client/team.h"
#include "common/endpoint.h"

namespace towline::middleware {

struct NodeOptions {
  Endpoint endpoint;

  // Without a name, the name, size, id, role and recovery are those that a runner has put in the
  // environment. Its labels are added to the chain's, and the reverse.
  TeamOptions team;

  ChainOptions chain;
  ClientOptions client;
};

// One member of a team: a chain, and the client that connects it. Destroying it leaves the team.
class Node {
 public:
  // Returns once this is a member. The others may not have joined yet. ALREADY_EXISTS if another
  // node has the id, and FAILED_PRECONDITION if the team has another size or nothing names one.
  static absl::StatusOr<std::unique_ptr<Node>> Join(NodeOptions options = {});

  Chain& chain() { return *chain_; }

  // For topics and tasks. What it publishes is accepted before the chain's later barriers open.
  Client& client() { return client_; }

  // The latest that is known of the team: the id of this run of it, and each node's role and state.
  v1::TeamInfo team() const { return team_->info(); }

 private:
  explicit Node(Client client) : client_(std::move(client)) {}

  Client client_;
  std::unique_ptr<Team> team_;
  std::unique_ptr<Chain> chain_;
};

// A middleware whose front half is a task. The handler, which Serve registers on a worker, gets the
// whole context, and the fields that it changes are applied at once. If the step fails or the chain
// stops, the task is cancelled. `client` must outlive the middleware.
Middleware Remote(Client& client, std::string handler, SubmitOptions options = {});

}  // namespace towline::middleware

#endif  // TOWLINE_CLIENT_MIDDLEWARE_NODE_H_
