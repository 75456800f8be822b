"""Every subcommand against a coordinator and worker processes, and bad input to them."""

import hashlib
import resource
import signal
import socket
import stat
import subprocess

from fixture import HOLD, SANITIZED, TowlineTest, lines


class Serving(TowlineTest):
    def test_picks_a_port_and_stops_cleanly(self):
        for number in [signal.SIGTERM, signal.SIGINT]:
            server = self.serve(listen="127.0.0.1:0")
            self.towline("status")
            server.send_signal(number)
            self.finish(server)

    def test_default_folder_and_open_file_limit(self):
        script = "ulimit -Sn 100; exec towline serve --listen 127.0.0.1:0"
        server = self.spawn(["sh", "-c", script])
        self.until(lambda: server.out, server)
        soft, hard = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
        self.assertEqual(soft, hard)
        self.assertTrue(any((self.home / ".local/state/towline").iterdir()))

    def refused(self, listen, data, says):
        process = self.start("serve", "--listen", listen, "--data", data, local=True)
        self.assertEqual(self.finish(process, 3, says).out, "")

    def test_second_coordinator_on_one_folder_or_port(self):
        self.serve()
        self.refused("127.0.0.1:0", "data", "another coordinator")
        self.refused(self.address, "other", self.address)
        self.towline("status")

    def test_unwritable_data_folder(self):
        (self.home / "file").touch()
        self.refused("127.0.0.1:0", "file/data", "file")
        self.towline("map", "--data", "file/data", "true", local=True, status=3, says="file")

    def test_tokens(self):
        self.serve()
        path = self.home / ".config/towline/token"
        self.assertEqual(stat.S_IMODE(path.stat().st_mode), 0o600)
        self.towline("status")
        self.towline("status", env={"TOWLINE_TOKEN": "wrong"}, status=3, says="token")
        stranger = {"HOME": str(self.home / "tmp")}
        self.towline("submit", "true", env=stranger, status=3, says="token")
        self.towline("status", "--token-file", path, env=stranger)
        run = self.towline("status", "--json", env=stranger | {"TOWLINE_TOKEN": path.read_text()})
        self.assertEqual(run.objects, [])

    def test_no_auth(self):
        self.serve("--no-auth")
        self.towline("status")
        self.assertFalse((self.home / ".config").exists())

    def test_limit_is_named(self):
        self.serve("--max-tasks", 2)
        self.towline("submit", "--handler", "echo", "a", "b", "c", status=3, says="limit")

    def test_no_coordinator_at_the_address(self):
        for arguments in [["map", "echo"], ["submit", "true"], ["wait", "g"], ["workers"]]:
            self.towline(*arguments, stdin="a\n", status=3, says=self.address)

    def test_worker_and_wait_can_come_before_the_coordinator(self):
        worker = self.start("worker", "--name", "early")
        waiting = self.start("workers", "--wait", 1)
        self.until(lambda: worker.err, worker)
        self.serve()
        self.assertIn("early", self.finish(waiting).out)


class Cluster(TowlineTest):
    def setUp(self):
        super().setUp()
        self.serve()

    def test_map_uses_every_worker(self):
        self.worker("left", slots=1)
        self.worker("right", slots=1)
        process = self.start("map", "--json", "sh", "-c", HOLD, stdin="a\nb\n")
        self.await_started(2)
        self.go()
        self.assertCountEqual(
            [t["worker"] for t in self.finish(process).objects], ["left", "right"]
        )
        self.assertEqual(self.towline("status", "--json").objects, [])

    def test_map_says_when_the_variable_makes_it_remote(self):
        self.worker("w")
        env = {"TOWLINE_ADDRESS": self.address}
        run = self.towline("map", "echo", local=True, stdin="a\n", env=env, says="TOWLINE_ADDRESS")
        self.assertEqual((run.out, self.workers()["w"]["succeeded"]), ("a\n", 1))

    def test_jobs_bounds_a_cluster_too(self):
        self.worker("w", slots=4)
        script = "mkdir lock && sleep 0.02 && rmdir lock"
        self.towline("map", "-j1", "sh", "-c", script, stdin=lines(range(4)))

    def test_submit_wait_status_release(self):
        for index, word in enumerate(["{}", "two"]):
            self.assertEqual(
                self.towline("submit", "--group", "g", "echo", word).out, f"g:{index}\n"
            )
        self.towline("submit", "--group", "g", "--handler", "echo", stdin="from stdin")
        self.assertRegex(self.towline("status").out, r"g +waiting +3 +3 (.|\n)*no worker")
        self.worker("w")
        self.assertEqual(self.towline("wait", "g").out, "{}\ntwo\nfrom stdin\n")
        self.assertEqual(self.group("g")["state"], "succeeded")
        self.towline("release", "g")
        self.towline("status", "g", status=3)

    def test_submit_with_a_key_adds_one_task(self):
        for _ in range(2):
            self.assertEqual(self.towline("submit", "--key", "k", "true").out, "default:0\n")
        self.towline("submit", "--key", "k", "false", status=3)

    def test_cancel_and_retry(self):
        self.towline("submit", "--group", "g", "--handler", "echo", "a", "b", "c")
        self.assertEqual(self.towline("cancel", "g", "--index", 1).out, "g: cancelled 1 task\n")
        self.worker("w")
        self.assertEqual(self.towline("wait", "g", status=1, says="1 cancelled").out, "a\nc\n")
        (failure,) = self.towline("status", "g", "--failed", "--json").objects
        self.assertEqual((failure["index"], failure["reason"]), (1, "cancelled"))
        self.towline("retry", "g")
        self.assertEqual(self.towline("wait", "g").out, "a\nb\nc\n")

    def test_dependencies(self):
        self.worker("w", slots=4)
        self.towline("submit", "--group", "first", "sh", "-c", f"{HOLD}; echo made > file")
        self.towline("submit", "--group", "first", "false")
        self.towline("submit", "--group", "one", "--after", "first:0", "cat", "file")
        self.towline("submit", "--group", "all", "--after", "first", "true")
        self.assertEqual(self.group("one")["state"], "waiting")
        self.go()
        self.assertEqual(self.towline("wait", "one").out, "made\n")
        (task,) = self.towline("wait", "all", "--json", status=1).objects
        self.assertEqual(task["reason"], "dependency_failed")

    def test_priority(self):
        for name, priority in [("low", -1), ("high", 5)]:
            script = f"echo {name} >> order"
            self.towline("submit", "--group", name, "--priority", priority, "sh", "-c", script)
        self.worker("w", slots=1)
        self.towline("wait", "low")
        self.assertEqual(self.words("order"), ["high", "low"])

    def test_labels_and_resources(self):
        self.worker("plain")
        self.worker("big", "--label", "gpu=a100", "--resource", "licence=1")
        self.assertRegex(self.towline("workers").out, r"big +active +2 .*gpu=a100 +licence=1")
        script = "mkdir lock && sleep 0.02 && rmdir lock"
        flags = ["--json", "--require", "gpu=a100", "--resource", "licence=1"]
        tasks = self.towline("map", *flags, "sh", "-c", script, stdin="1\n2\n3\n").objects
        self.assertEqual({task["worker"] for task in tasks}, {"big"})

    def test_map_and_wait_say_why_nothing_moves(self):
        self.towline("submit", "--group", "g", "--handler", "resize", "x")
        processes = [self.start("wait", "g"), self.start("map", "--handler", "resize", stdin="x\n")]
        for process in processes:
            self.until(lambda p=process: "no worker has handler `resize`" in p.err, process)

    def test_ctrl_c_cancels_an_unnamed_group(self):
        self.worker("w")
        process = self.start("map", "sh", "-c", HOLD, stdin=lines(range(9)))
        self.await_started(2)
        process.send_signal(signal.SIGINT)
        self.finish(process, 130)
        self.assertEqual(self.towline("status", "--json").objects, [])
        self.until(lambda: self.workers()["w"]["held"] == 0)

    def test_ctrl_c_detaches_from_a_named_group(self):
        self.worker("w")
        process = self.start("map", "--group", "g", "sh", "-c", f"{HOLD}; echo $0", stdin="a\nb\n")
        self.await_started(2)
        process.send_signal(signal.SIGINT)
        self.finish(process, 130, says=f"towline wait --address {self.address} g")
        self.go()
        self.assertEqual(self.towline("wait", "g").out, "a\nb\n")

    def test_detach(self):
        items = lines(range(20_000))
        name = self.towline("map", "--detach", "--handler", "echo", stdin=items).out.strip()
        self.assertEqual(self.group(name)["waiting"], 20_000)
        self.worker("w")
        run = self.towline("map", "--group", name, "--handler", "echo", stdin="new\n" + items)
        self.assertTrue(run.out == "new\n" + items)
        self.assertEqual(self.group(name)["total"], 20_001)

    def test_keep(self):
        self.worker("w")
        self.towline("submit", "--keep", "100ms", "true")
        self.until(lambda: self.towline("status", "--json").objects == [])

    def test_drain(self):
        worker = self.worker("w")
        self.towline("drain", "w")
        self.finish(worker)
        self.towline("workers", "--wait", 1, "--timeout", "100ms", status=3, says="0 of 1 worker")

    def test_commands_need_exec(self):
        self.start("worker")
        self.towline("workers", "--wait", 1)
        self.towline("submit", "true")
        self.assertIn("towline.exec", self.group("default")["waiting_reasons"][0])

    def test_namespaces_are_apart(self):
        self.worker("w")
        self.towline("submit", "--namespace", "team", "--group", "g", "true")
        self.towline("status", "g", status=3)
        self.assertIn("no worker", self.towline("status", "--namespace", "team").out)

    def test_large_output_passes_through_bounded_memory(self):
        worker = self.worker("w")
        command = ["sh", "-c", "seq 1000000; head -c 200000000 /dev/zero"]
        expected = self.spawn(command, stdout=subprocess.PIPE)
        process = self.start("map", *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdin.write(b"x\n")
        process.stdin.flush()
        while piece := expected.stdout.read(1 << 20):
            self.assertTrue(process.stdout.read(len(piece)) == piece, process.err)
        for part in [] if SANITIZED else [process, worker, self.server]:
            self.assertLess(part.peak_mib(), 150, part.args)
        process.stdin.close()
        self.finish(process)

    def test_large_input(self):
        self.worker("w")
        data = hashlib.shake_128().digest(5_000_000)
        (self.home / "input").write_bytes(data)
        self.towline("submit", "--handler", "echo", "--input-file", "input")
        run = self.towline("wait", "-0", "default")
        self.assertTrue(run.out.encode(errors="surrogateescape") == data + b"\0")

    def test_unknown_names(self):
        for subcommand in ["wait", "status", "cancel", "retry", "release", "drain"]:
            self.towline(subcommand, "absent", status=3, says="absent")
        self.towline("submit", "--after", "absent", "true", status=3, says="absent")

    def test_malformed_requests_disturb_nobody(self):
        self.towline("submit", "--group", "g", "--handler", "echo", "kept")
        self.towline("submit", "--group", "x" * 300, "true", status=3, says="limit of 256")
        for name in ["a\x1b[2Jb", "\udcff"]:
            run = self.towline("submit", "--group", name, "true", status=2, says="group")
            self.assertNotIn("\x1b", run.err)
        self.towline("cancel", "g", "--index", 99, status=3, says="99")
        host, port = self.address.split(":")
        for data in [b"GET / HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\xff" * 99]:
            with socket.create_connection((host, int(port))) as connection:
                connection.sendall(data)
        self.worker("w")
        self.assertEqual(self.towline("wait", "g").out, "kept\n")

    def test_tables_cannot_command_the_terminal(self):
        self.worker("w", "--label", "note=\u009b2J")
        self.towline("submit", "no\x1b[2Jprogram")
        shown = self.towline("wait", "default", status=1).err
        for arguments in [["workers"], ["status", "default", "--failed"]]:
            shown += self.towline(*arguments).out + self.towline(*arguments, "--json").out
        self.assertRegex(shown, r"\A[ -~\n]*2J[ -~\n]*\Z")
