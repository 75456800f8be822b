"""Processes that are forked from one with an open client, as under `gunicorn --preload`."""

import textwrap
import unittest

import grpc
from fixture import is_alive
from support import ClientTest

PRELUDE = """
import os, sys, threading, time, towline
from towline._net import relay

parent = towline.Client()
parent.launch("echo")

def in_child(function):
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        function()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0

def error_of(function, *arguments):
    try:
        function(*arguments)
    except towline.TowlineError as error:
        return f"{type(error).__name__}: {error}"
"""


class ForkTest(ClientTest):
    def setUp(self):
        super().setUp()
        self.worker("w")

    def script(self, source, **options):
        return self.python(PRELUDE + textwrap.dedent(source), **options)

    def output(self, source, **options):
        return self.finish(self.script(source, **options)).out

    def test_new_clients_work_while_the_parent_is_busy_and_keeps_its_stream(self):
        out = self.output("""
            def work():
                with towline.Client() as client:
                    results = client.map("echo", range(2000), returns=int)
                    assert [result.value for result in results] == list(range(2000))

            def keep_busy():
                while not done.is_set():
                    assert parent.launch("echo", b"x") == b"x"

            stream = parent.aio.backend.session.link._duplex
            done = threading.Event()
            (busy := threading.Thread(target=keep_busy, daemon=True)).start()
            in_child(work)
            in_child(work)
            done.set()
            busy.join()
            print(parent.launch("echo", b"y"), parent.aio.backend.session.link._duplex is stream)
        """)
        self.assertEqual(out, "b'y' True\n")

    @unittest.skipIf(grpc.__version__.startswith("1.51."), "its handler can hang a second fork")
    def test_a_child_can_fork_in_its_turn(self):
        out = self.output("""
            def work():
                with towline.Client() as client:
                    in_child(lambda: print(towline.Client().launch("echo", 1, returns=int)))
                    print(client.launch("echo", 2, returns=int))

            in_child(work)
        """)
        self.assertEqual(out, "1\n2\n")

    def test_grpc_closes_none_of_the_sockets_that_it_may_still_write_to(self):
        """Its handlers for fork would, unless a thread is inside gRPC, as one is during a call."""
        source = """
            import os, towline
            from towline._base.waiting import block
            from towline._net.channel import Channel
            from towline._net.endpoint import Endpoint
            from towline.v1.blob_pb2 import BlobStore, GetBlobStoreRequest

            def files():
                paths = [f"/proc/self/fd/{fd}" for fd in range(64)]
                return [os.readlink(path) for path in paths if os.path.exists(path)]

            channel = Channel(Endpoint.resolve())
            block(channel.call("BlobService/GetBlobStore", GetBlobStoreRequest(), BlobStore))
            before = files()
            if os.fork() == 0:
                print(files() == before, "GRPC_ENABLE_FORK_SUPPORT" in os.environ, flush=True)
                os._exit(0)
            os.wait()
        """
        self.assertEqual(self.finish(self.python(source)).out, "True False\n")

    def test_large_values_and_refusals_get_through(self):
        source = """
            def work():
                with towline.Client() as client:
                    data = os.urandom(9 << 20)
                    print(client.launch("echo", data) == data)
                    blob = towline.v1.packet_pb2.BlobRef(sha256=bytes(32), size_bytes=1)
                    print(error_of(client.blobs.get, blob).partition(":")[0])
                print(error_of(lambda: towline.Client(token="wrong")).partition(":")[0])
                print(error_of(towline.Client, "unix:nobody").partition(": No such")[0])

            in_child(work)
        """
        self.assertEqual(
            self.output(source, env={"TOWLINE_DIRECT": "0"}).splitlines(),
            [
                "True",
                "NotFoundError",
                "UnauthenticatedError",
                "UnavailableError: no coordinator at unix:nobody",
            ],
        )

    def test_a_client_works_after_the_parent_has_used_grpc_by_itself(self):
        program = self.python(
            """
            import grpc, os

            channel = grpc.insecure_channel(os.environ["TOWLINE_ADDRESS"])
            grpc.channel_ready_future(channel).result()
            if os.fork() == 0:
                import towline

                print(towline.Client().launch("echo", b"x"), flush=True)
                os._exit(0)
            os.wait()
            """,
            env={"GRPC_ENABLE_FORK_SUPPORT": "0"},
        )
        self.assertEqual(self.finish(program).out, "b'x'\n")

    def test_a_new_executor_works(self):
        out = self.output("""
            def work():
                with towline.Executor(1) as pool:
                    print(pool.submit(len, bytes(4 << 20)).result())

            in_child(work)
        """)
        self.assertEqual(out, f"{4 << 20}\n")

    def test_a_client_outlasts_its_relay_which_ends_with_its_process(self):
        out = self.output("""
            def work():
                client = towline.Client()
                relay._relay().process.kill()
                assert client.launch("echo", b"x") == b"x"
                print(relay._relay().process.pid, flush=True)
                os._exit(0)

            in_child(work)
        """)
        self.until(lambda: not is_alive(int(out)))

    def test_without_an_interpreter_the_remedy_is_named(self):
        out = self.output("""
            sys.executable = "/bin/false"
            in_child(lambda: print(error_of(towline.Client)))
        """)
        self.assertRegex(out, "exited with 1; let the parent make no Client .* `spawn`")

    def test_an_inherited_client_is_refused_whoever_had_its_lock(self):
        out = self.output("""
            def use():
                for call in parent.list_groups, future.result, lambda: parent.blobs.put(b"x"):
                    print(error_of(call))

            def hold_lock():
                with parent.aio.backend.lock:
                    held.set()
                    done.wait()

            future = parent.submit(None, "absent")
            held, done = threading.Event(), threading.Event()
            threading.Thread(target=hold_lock).start()
            held.wait()
            in_child(use)
            done.set()
        """)
        refusal = "ClosedError: a client does not survive fork; make a new one in this process\n"
        self.assertEqual(out, 3 * refusal)
