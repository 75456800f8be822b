"""`towline run`, with shell scripts as its nodes."""

import signal

from fixture import TowlineTest, is_alive

# A node with a child. Both wait for ever, once their ids are in the file `started`.
FAMILY = "sleep 1000 & echo $$ $! >> started; wait"
DEAF = f"trap '' TERM INT; {FAMILY}"
TELL = "echo $TOWLINE_TEAM $TOWLINE_NODE_ID/$TOWLINE_TEAM_SIZE $TOWLINE_ROLE"


class RunTest(TowlineTest):
    def nodes(self, script, *flags, local=True, **options):
        return self.start("run", *flags, "--", "sh", "-c", script, local=local, **options)

    def await_all_gone(self):
        self.until(lambda: not any(map(is_alive, self.words("started"))))

    def test_nodes_find_their_place_and_an_embedded_coordinator(self):
        flags = ["--team", "t", "--size", 3, "--role", "actor", "--role", "1=learner"]
        runner = self.finish(self.nodes(f"towline emit topic data && {TELL}", *flags))
        self.assertCountEqual(
            runner.out.splitlines(), ["t 0/3 actor", "t 1/3 learner", "t 2/3 actor"]
        )
        self.assertEqual(list((self.home / "tmp").iterdir()), [])

    def test_a_runner_starts_its_part_of_a_team(self):
        self.serve()
        flags = ["--team", "t", "--size", 4, "--first-id", 1, "--count", 2]
        script = f'towline emit places "$({TELL})"'
        self.finish(self.nodes(script, *flags, local=False, env={"TOWLINE_ROLE": "stale"}))
        heard = self.towline("listen", "places", "--from-start", "--count", 2).out
        self.assertCountEqual(heard.splitlines(), ["t 1/4", "t 2/4"])

    def test_a_failure_ends_the_others_even_if_they_ignore_signals(self):
        fail = "until [ -s started ]; do sleep 0.01; done; exit 7"
        script = f"if [ $TOWLINE_NODE_ID = 1 ]; then {fail}; fi; {DEAF}"
        self.finish(self.nodes(script, "--size", 2, "--grace", "20ms"), 1, "node 1 exited with 7")
        self.await_all_gone()

    def test_retries_are_counted(self):
        script = "echo $TOWLINE_RESTARTS:$TOWLINE_RECOVERY_SECONDS; exit 1"
        runner = self.nodes(script, "--size", 1, "--auto-recover", "--max-restarts", 2)
        self.finish(runner, 1, "on try 3, its last")
        self.assertEqual(runner.out.split(), ["0:60", "1:60", "2:0"])

    def test_a_signal_is_passed_on_and_restarts_nobody(self):
        script = f"trap 'echo got it; exit 1' INT; {FAMILY}"
        runner = self.nodes(script, "--size", 2, "--auto-recover")
        self.await_started(4)
        runner.send_signal(signal.SIGINT)
        self.assertEqual(self.finish(runner, 130).out, "got it\n" * 2)
        self.await_all_gone()

    def test_no_node_outlives_a_killed_runner(self):
        runner = self.nodes(DEAF, "--size", 2)
        self.await_started(4)
        runner.kill()
        self.await_all_gone()

    def test_what_has_left_the_group_ends_with_its_node(self):
        daemon = "setsid sh -c 'echo $$ >> started; exec sleep 1000' &"
        self.finish(self.nodes(f"{daemon} until [ -s started ]; do sleep 0.01; done", "--size", 1))
        self.assertFalse(is_alive(self.words("started")[0]))

    def test_bad_usage_starts_nothing(self):
        for flags, says in [
            ([], "--size"),
            (["--size", 0], "1 to 1024 nodes"),
            (["--size", 2, "--count", 3], "the ids 0 to 1"),
            (["--size", 2, "--count", 1], "--address"),
            (["--size", 2, "--role", "2=x"], "a role for node 2"),
            (["--size", 2, "--role", "a", "--role", "b"], "one role"),
            (["--size", 2, "--max-restarts", 1], "--auto-recover"),
        ]:
            self.assertEqual(self.finish(self.nodes("echo ran", *flags), 2, says).out, "")
        self.towline("run", "--size", 2, "--", "./nothing", local=True, status=2, says="./nothing")
        self.towline("run", "--size", 2, local=True, status=2, says="no program")
