"""A C++ node and a Python node in one team, with a remote middleware in either language."""

from peers import COMMANDS, PeerTest


class MixedTeam(PeerTest):
    def check(self, finisher, follower):
        """The worker is in the follower's language. It doubles the weights in each step."""
        self.peer(follower, "worker")
        nodes = {}
        for number, (role, language) in enumerate({"finisher": finisher, "x": follower}.items()):
            place = ["--team", "t", "--size", 2, "--first-id", number, "--count", 1, "--role", role]
            nodes[language] = self.start("run", *place, "--", *COMMANDS[language]("node"))
        for language, other in (finisher, follower), (follower, finisher):
            self.assertEqual(
                self.finish(nodes[language]).out,
                f"0 0 even {other}, 1 0.5 odd {other}, 2 1 even {other}, "
                f"weights 8 4 by {follower}\n",
            )

    def test_cpp_finishes_and_python_serves(self):
        self.check("C++", "Python")

    def test_python_finishes_and_cpp_serves(self):
        self.check("Python", "C++")
