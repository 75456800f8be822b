"""What each token may do, as a stock client that knows only reflection finds it."""

import queue

import grpc
from google.protobuf import descriptor_pb2, empty_pb2, unknown_fields
from secured import SecuredTest

import towline
from towline import errors
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import worker_pb2

# The table of docs/security.md. A method that is missing here fails the test.
EVERYBODY = {"read-only", "worker", "client", "admin"}
METHODS = {
    "Session WaitAll GetGroup GetTasks ListGroups ListWorkers Subscribe ListTopics GetQueue "
    "ListQueues ReadBlob KeepBlob DownloadBlob SignRead CheckBlob GetBlobStore "
    "ServerReflectionInfo": EVERYBODY,
    "Submit Cancel Release Publish DeleteTopic WriteBlob OpenQueue Put Get Ack Exchange "
    "UploadBlob SignWrite InstallBlob "
    "Hold CloseQueue DeleteQueue JoinTeam LeaveTeam Barrier FinishTeam": EVERYBODY - {"read-only"},
    "Map Launch Retry DrainWorker": {"client", "admin"},
    "Work": {"worker", "admin"},
}
ALLOWED = {method: roles for methods, roles in METHODS.items() for method in methods.split()}
IN_SESSION = ALLOWED | {"LeaseBlobs": EVERYBODY, "Forget": EVERYBODY - {"read-only"}}

HANDLERS = """
import towline

@towline.handler
def count(limit: int):
    yield from range(limit)

@towline.handler
def everything(data: bytes, task: towline.TaskContext) -> int:
    task.publish("seen", "it")
    with towline.Enqueuer(task.client, "count", [4], returns=int) as loader:
        loader.start()
        total = sum(item.value for item in loader)
    return total + len(task.launch("echo", data)) + len(task.map("echo", [b"a", b"b"]))

@towline.handler
def overstep(task: towline.TaskContext) -> None:
    task.client.submit("named", "echo", b"")
"""


def fields(data, *path):
    """The values at a path of field numbers in a message of any type."""
    if not path:
        return [data]
    found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data))
    return [x for f in found if f.field_number == path[0] for x in fields(f.data, *path[1:])]


class RolesTest(SecuredTest):
    def setUp(self):
        super().setUp()
        self.serve("--tls-auto")
        trust = grpc.ssl_channel_credentials((self.credentials / "ca.pem").read_bytes())
        self.channel = self.enterContext(grpc.secure_channel(self.address, trust))

    def call(self, path, token, *requests):
        metadata = [("authorization", f"Bearer {token}")] if token else []
        return self.channel.stream_stream(path)(iter(requests), metadata=metadata, timeout=60)

    def reflect(self, field, text, *path):
        request = bytes([field << 3 | 2, len(text)]) + text
        method = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        (response,) = self.call(method, self.token("read-only"), request)
        return fields(response, *path)

    def methods(self):
        for name in self.reflect(7, b"*", 6, 1, 1):
            file = descriptor_pb2.FileDescriptorProto.FromString(self.reflect(4, name, 4, 1)[0])
            (service,) = (s for s in file.service if name.decode().endswith(f".{s.name}"))
            yield from (f"/{name.decode()}/{method.name}" for method in service.method)

    def session(self, role, *calls):
        """Returns the code that each call ends with."""
        request = pb.SessionRequest(calls=calls)
        for number, call in enumerate(request.calls):
            call.id = number
        path = "/towline.v1.CoordinatorService/Session"
        stream = self.call(path, self.token(role), request.SerializeToString())
        replies = [
            reply for data in stream for reply in pb.SessionResponse.FromString(data).replies
        ]
        return [reply.refusal.code for reply in sorted(replies, key=lambda r: r.id) if reply.last]

    def test_every_method_but_health_wants_a_token_of_the_right_role(self):
        def code(path, token):
            call = self.call(path, token, b"\xff")  # What gets as far as reading it, refuses it.
            return call.code().name

        admin, seen = self.token("admin"), set()
        for path in self.methods():
            if path.startswith("/grpc.health.v1.Health/"):
                self.assertEqual(code(path, None), "INVALID_ARGUMENT")
                continue
            for token in None, "wrong", admin[:-1], admin + "0":
                self.assertEqual(code(path, token), "UNAUTHENTICATED", path)
            seen.add(method := path.rpartition("/")[2])
            for role in EVERYBODY:
                expected = "INVALID_ARGUMENT" if role in ALLOWED[method] else "PERMISSION_DENIED"
                self.assertEqual(code(path, self.token(role)), expected, (path, role))
        self.assertEqual(seen, set(ALLOWED))

    def test_a_session_holds_each_call_to_the_same_table(self):
        kinds = [
            f for f in pb.Call.DESCRIPTOR.fields if f.name not in ("id", "acknowledge", "hang_up")
        ]
        for role in EVERYBODY:
            codes = self.session(role, *(pb.Call(**{kind.name: {}}) for kind in kinds))
            for kind, code in zip(kinds, codes, strict=True):
                allowed = role in IN_SESSION[kind.message_type.name.removesuffix("Request")]
                self.assertEqual(
                    code != errors.PermissionDeniedError.code, allowed, (role, kind.name)
                )

    def test_it_matters_which_group_is_meant_even_by_its_id(self):
        submit = {"handler": "absent", "inputs": [{}]}
        refs = [{"name": "g"}, {"token": "t"}]
        self.session("client", *(pb.Call(submit={"group": ref, **submit}) for ref in refs))
        with towline.Client(join=self.join("read-only")) as client:
            ids = [{"id": group.id} for group in client.list_groups()]
        children = {"parent": {"group_id": ids[0]["id"], "index": 0}}
        named, anonymous = [refs[0], ids[0]], [refs[1], ids[1]]
        denied = errors.PermissionDeniedError.code

        def codes(role, kind, groups, **rest):
            return set(
                self.session(role, *(pb.Call(**{kind: {"group": g, **rest}}) for g in groups))
            )

        self.assertEqual(codes("worker", "submit", [children, *anonymous], **submit), {0})
        self.assertEqual(codes("worker", "submit", named, **submit), {denied})
        command = submit | {"handler": "towline.exec"}
        self.assertEqual(codes("worker", "submit", [children, *anonymous], **command), {denied})
        for kind in "cancel", "release":
            self.assertEqual(codes("worker", kind, named), {denied})
        self.assertEqual(codes("read-only", "wait_all", named, only_finished=True), {0})
        self.assertEqual(codes("read-only", "wait_all", anonymous, only_finished=True), {denied})
        plain = pb.SubmitRequest(group=refs[0], **submit).SerializeToString()
        call = self.call("/towline.v1.CoordinatorService/Submit", self.token("worker"), plain)
        self.assertEqual(call.code(), grpc.StatusCode.PERMISSION_DENIED)

    def test_a_worker_token_submits_pickles_only_for_a_call_that_is_running(self):
        pickled = {"handler": "towline.python", "inputs": [{}]}
        self.session("client", pb.Call(submit={"group": {"name": "g"}, **pickled}))
        with towline.Client(join=self.join("read-only")) as client:
            sponsor = {"group_id": client.get_group("g").id}
        nested = {"group": {"parent": sponsor}, "sponsor": sponsor, **pickled}
        denied = errors.PermissionDeniedError.code
        self.assertEqual(self.session("worker", pb.Call(submit=nested)), [denied])

        requests = queue.SimpleQueue()
        self.addCleanup(requests.put, None)
        hello = worker_pb2.WorkRequest(hello={"handlers": ["towline.python"]})
        requests.put(hello.SerializeToString())
        work = self.channel.stream_stream("/towline.v1.WorkerService/Work")
        metadata = [("authorization", f"Bearer {self.token('worker')}")]
        responses = work(iter(requests.get, None), metadata=metadata, timeout=60)
        next(data for data in responses if worker_pb2.WorkResponse.FromString(data).batches)
        changes = [{}, {"sponsor": None}, {"handler": "towline.exec"}, {"group": {"name": "g"}}]
        calls = (pb.Call(submit=nested | change) for change in changes)
        self.assertEqual(self.session("worker", *calls), [0, denied, denied, denied])

    def test_a_worker_token_is_enough_for_what_handlers_do(self):
        (self.home / "shop.py").write_text(HANDLERS)
        self.python_worker("shop.py", "--slots", 2, "--join", self.join("worker"))
        with towline.Client(join=self.join("client")) as client:
            size = 4 << 20
            self.assertEqual(client.launch("everything", bytes(size), returns=int), 6 + size + 2)
            with self.assertRaisesRegex(towline.TaskError, "a worker token may not call Submit"):
                client.launch("overstep")

    def test_commands_run_and_are_watched_with_the_least_roles(self):
        def run(role, subcommand, *words, **options):
            return self.command(subcommand, "--join", self.join(role), *words, **options)

        misfit = self.launch("worker", "--join", self.join("client"))
        self.await_log(misfit, "a client token may not run tasks")
        self.launch("worker", "--exec", "--join", self.join("worker"))
        size = 4 << 20
        flags = ["--group", "g", "--line-buffer", "--", "head", "-c", "{}", "/dev/zero"]
        self.assertEqual(len(run("client", "map", *flags, stdin=f"{size}\n").out), size)
        for subcommand in "wait", "logs":
            self.assertEqual(len(run("read-only", subcommand, "g").out), size)
        run("read-only", "status", "g")
        run("read-only", "release", "g", status=3, says="that takes a client or an admin token")
        run("worker", "map", "echo", stdin="a\n", status=3, says="may not submit commands")
