"""`serve --scratch --data`, and what the command line shows of the Python calls in it."""

import queue
import subprocess

import grpc
from fixture import TowlineTest

from towline.v1 import coordinator_pb2 as pb
from towline.v1 import coordinator_pb2_grpc, event_pb2, worker_pb2, worker_pb2_grpc

PICKLE = b"\x80\x05pickled"


class ScratchTest(TowlineTest):
    def host(self, name="scratch", *, wait=True):
        (self.home / name).mkdir(exist_ok=True)
        flags = ["--scratch", self.home / name, "--data", "data", "--no-auth"]
        server = self.start("serve", *flags, local=True, stdin=subprocess.PIPE)
        if wait:
            self.until(lambda: server.out.endswith("\n") or server.poll() is not None, server)
            self.assertRegex(server.out, r"^listening on ", server.err)
            self.address = server.out.split()[-1]
        return server

    def local(self, subcommand, *words, **options):
        return self.towline(subcommand, "--data", "data", *words, local=True, **options)

    def run_calls(self):
        """Of four calls, one succeeds, one fails, one runs and one waits."""
        channel = self.enterContext(grpc.insecure_channel(self.address))
        stub = coordinator_pb2_grpc.CoordinatorServiceStub(channel)
        for title, count in ("fit", 3), ("plot", 1):
            request = pb.SubmitRequest(
                group={"name": "sweep"},
                handler="towline.python",
                inputs=[{"data": PICKLE}] * count,
                options={"title": title},
            )
            group = stub.Submit(request).group_id
        events = [
            {"data": b"epoch 1\n"},
            {"data": PICKLE, "type": "application/x-towline-notes"},
            {"data": b"a warning\n", "type": "application/x-towline-stderr"},
        ]
        stub.Publish(event_pb2.PublishRequest(topic=f"towline.group.{group}.output", events=events))

        requests = queue.SimpleQueue()
        self.addCleanup(requests.put, None)
        hello = {"name": "host", "handlers": ["towline.python"], "incarnation": 1}
        hello["capabilities"] = {"adoption_grace": {"seconds": 3600}}
        requests.put(worker_pb2.WorkRequest(hello=hello))
        self.work = worker_pb2_grpc.WorkerServiceStub(channel).Work(iter(requests.get, None))
        tasks = (task for reply in self.work for batch in reply.batches for task in batch.tasks)
        failure = {"message": "ValueError: bad rate", "stack_trace": 'File "sweep.py", line 7'}
        for ending in {}, {"failure": failure}:
            outcome = {"attempt_id": next(tasks).attempt_id, "output": {"data": PICKLE}, **ending}
            requests.put(worker_pb2.WorkRequest(outcomes=[outcome]))
        next(tasks)

    def test_the_state_outlasts_a_kill_and_the_end_of_stdin(self):
        server = self.host()
        self.towline("submit", "--group", "g", "--handler", "absent", "x")
        server.kill()
        server = self.host()
        self.assertTrue((self.home / "scratch/plain").is_socket())
        self.assertEqual(self.group("g")["waiting"], 1)
        server.stdin.close()
        self.host("next")
        self.finish(server)
        self.assertFalse((self.home / "scratch").exists())
        self.assertEqual(self.group("g")["waiting"], 1)

    def test_other_commands_are_its_guests_and_a_second_one_is_refused(self):
        self.host()
        self.towline("submit", "--group", "g", "--handler", "absent", "x")
        second = self.host("second", wait=False)
        self.assertEqual(self.local("status", "g", "--json").objects[0]["total"], 1)
        self.finish(second, 3, says="another towline is using the data folder")
        self.local("release", "g")
        self.towline("status", "g", status=3, says="no group")

    def test_calls_are_shown_by_title_and_without_pickles(self):
        self.host()
        self.run_calls()
        status = self.local("status", "sweep")
        self.assertRegex(status.out, r"fit +3 +0 +1 +1 +1\nplot +1 +1 +0 +0 +0\n")
        self.assertRegex(status.out, r"(?s)Running:.*\n2 .* fit\n.*\n1 +fit +error +ValueError")
        titles = self.local("status", "sweep", "--json").objects[0]["titles"]
        self.assertEqual(titles["plot"]["waiting"], 1)

        logs = self.local("logs", "sweep", says="task 1 (fit) failed on host: ValueError: bad rate")
        self.assertEqual(logs.out, "epoch 1\n")
        self.assertRegex(logs.err, r'(?s)^a warning\n.*File "sweep.py", line 7\n$')
        one = self.local("logs", "sweep", 0, says="task 0 (fit) has not failed")
        self.local("cancel", "sweep")
        waited = self.local("wait", "sweep", status=1, says="1 of 4 Python calls succeeded")
        for shown in status, logs, one, waited:
            self.assertNotIn("pickled", shown.out + shown.err)

    def test_without_its_script_a_group_says_so_and_holds_up_no_command(self):
        server = self.host()
        self.run_calls()
        self.until(lambda: self.group("sweep")["failed"] == 1)
        self.towline("submit", "--group", "left", "--", "echo", "ran")
        server.destroy()
        idle = "nothing runs until its Python script is run again"
        self.assertIn(idle, self.local("status", "sweep").out)
        self.local("wait", "sweep", status=3, says=idle)
        self.assertIn("with their Python script", self.local("retry", "sweep").out)
        self.assertEqual(self.local("wait", "left").out, "ran\n")
