"""`serve --http`: who gets in, the metrics, and what the dashboard is told."""

import base64
import contextlib
import signal
import socket
import ssl

from fixture import HOLD, TIMEOUT_SECONDS, lines
from postgres import Postgres
from web import AWKWARD, WebTest

HEALTH = {"/healthz", "/readyz"}


def basic(pair):
    return {"Authorization": "Basic " + base64.b64encode(pair.encode()).decode()}


def series(name, handler="towline.exec", **more):
    labels = {"namespace": "default", "handler": handler} | more
    return f"towline_{name}{{" + ",".join(f'{k}="{v}"' for k, v in labels.items()) + "}"


class Door(WebTest):
    def connect(self):
        plain = socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)
        wrapped = self.tls.wrap_socket(plain, server_hostname="127.0.0.1") if self.tls else plain
        return self.enterContext(wrapped)

    def check_pipelining(self):
        request = f"GET /metrics HTTP/1.1\r\nAuthorization: Bearer {self.token}\r\n\r\n"
        connection, answers = self.connect(), b""
        connection.sendall(request.encode() * 20)
        while answers.count(b"\ntowline_serving 1\n") < 20:
            answers += (more := connection.recv(1 << 16))
            self.assertTrue(more)

    def test_every_route_but_health_needs_a_token(self):
        self.serve("--role-tokens", "roles", "--token-file", self.home / ".config/towline/token")
        routes = self.api("routes")
        self.assertLessEqual(HEALTH | {"/", "/metrics", "/app.js", "/api/task"}, set(routes))
        wrong = [{}, {"Authorization": "Bearer " + self.token[:-1]}, basic("me:wrong"), basic(":")]
        for route in [*routes, "/absent", "/healthz/../metrics"]:
            for headers in wrong:
                for method in ["GET", "HEAD"]:
                    status = self.fetch(route, headers, method).status
                    self.assertEqual(status, 200 if route in HEALTH else 401, route)
            self.assertNotEqual(self.fetch(route).status, 401, route)

        roles = (self.home / "roles").read_text().splitlines()
        tokens = [line.split()[1] for line in roles if line and line[0] != "#"]
        self.assertGreaterEqual(len(tokens), 3)
        for token in tokens:
            self.assertEqual(self.fetch("/", basic(f"anybody:{token}")).status, 200)
        self.assertEqual(self.fetch("/", basic(f"{self.token}:")).status, 200)
        self.assertNotIn(self.token, self.server.err)
        self.assertIn("default-src 'none'", self.fetch("/").headers["Content-Security-Policy"])

    def test_without_tokens_only_local_names_get_in(self):
        self.serve("--no-auth")
        self.assertEqual(self.fetch("/metrics", {"Host": "localhost:1"}).status, 200)
        for host in ["site.example", "unix", "unix:7421"]:
            self.assertEqual(self.fetch("/metrics", {"Host": host}).status, 403, host)

    def test_bad_listeners_are_refused(self):
        self.serve()
        flags = ["--listen", "127.0.0.1:0", "--data", "other", "--http"]
        for address, status, says in [
            ("0.0.0.0:0", 2, "--plaintext"),
            ("7421", 2, "HOST:PORT"),
            (f"127.0.0.1:{self.port}", 3, "in use"),
        ]:
            self.towline("serve", *flags, address, local=True, status=status, says=says)

    def test_requests_and_connections_are_bounded(self):
        self.serve()
        self.assertEqual(self.fetch("/metrics", method="POST").status, 405)
        self.assertEqual(self.fetch("/healthz", {"Content-Length": "9"}, "POST").status, 413)
        with contextlib.suppress(ConnectionError):
            self.assertIn(self.fetch("/healthz", {"Long": "x" * 20000}).status, (400, 413))
        for query in ["group?id=x", "groups?page=-1", "overview?span=7", "queues?namespace=%2F"]:
            self.assertEqual(self.fetch(f"/api/{query}").status, 400, query)
        self.assertEqual(self.fetch("/api/task?id=1&index=0").status, 404)
        self.check_pipelining()

        idle = [self.connect() for _ in range(300)]
        self.assertEqual(self.fetch("/healthz").status, 200)
        self.assertEqual(idle[0].recv(1), b"")
        # Callers that leave before their answer, and a stop with connections open.
        for connection in idle[-50:]:
            connection.sendall(
                f"GET /metrics HTTP/1.1\r\nAuthorization: Bearer {self.token}\r\n\r\n".encode()
            )
            connection.close()
        self.server.send_signal(signal.SIGTERM)
        self.finish(self.server)

    def test_https_and_client_certificates(self):
        for name in ["server", "client", "stranger"]:
            key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
            names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
            files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
            self.finish(self.spawn(["openssl", "req", "-x509", *key, *names, *files]))
        flags = ["--tls-cert", "server.pem", "--tls-key", "server.key"]
        self.serve(*flags, "--tls-client-ca", "client.pem")
        self.assertTrue(self.url.startswith("https://"))
        self.assertRaises(ConnectionError, self.fetch, "/healthz")

        self.tls = ssl.create_default_context(cafile=self.home / "server.pem")
        self.assertEqual(self.fetch("/healthz", {}).status, 200)
        self.assertEqual(self.fetch("/metrics").status, 403)
        self.tls.load_cert_chain(self.home / "stranger.pem", self.home / "stranger.key")
        self.assertRaises(OSError, self.fetch, "/metrics")
        self.tls.load_cert_chain(self.home / "client.pem", self.home / "client.key")
        self.assertEqual(self.fetch("/metrics", {}).status, 401)
        self.check_pipelining()

    def test_a_standby_is_alive_but_not_ready(self):
        url = self.enterContext(Postgres()).new_schema()
        flags = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--store", url]
        servers = []
        for serving in [1, 0]:
            servers.append(server := self.start("serve", *flags, local=True))
            self.until(lambda server=server: server.out, server)
            self.attach(server)
            self.assertEqual(self.fetch("/healthz").status, 200)
            self.assertEqual(self.fetch("/readyz").status, 200 if serving else 503)
            self.assertEqual(self.metrics()["towline_serving"], serving)
        self.assertIn("standby", self.fetch("/api/groups").text)
        servers[0].terminate()
        self.until(lambda: self.fetch("/readyz").status == 200)


class Figures(WebTest):
    def expect(self, wanted):
        def current():
            metrics = self.metrics()
            return {name: metrics.get(name) for name in wanted}

        with contextlib.suppress(AssertionError):
            self.until(lambda: current() == wanted)
        self.assertEqual(current(), wanted)

    def test_metrics_follow_tasks_through_retries_and_a_restart(self):
        self.serve()
        script = HOLD + '; [ "$0" -gt 1 ]'
        flags = ["--group", "g", "--detach", "--retries", "1", "--timeout", "1h"]
        self.towline("map", *flags, "--", "sh", "-c", script, "{}", stdin=lines(range(10)))
        self.towline("submit", "--group", "later", "--after", "g", "--", "true")
        self.expect({series("tasks_submitted_total"): 11})
        self.restart()
        self.worker("w")
        self.expect(
            {
                series("tasks_waiting"): 9,
                series("tasks_blocked"): 1,
                series("tasks_running"): 2,
                series("tasks_waiting", "echo"): 0,
                series("handler_slots"): 2,
                'towline_workers{namespace="default",state="active"}': 1,
                'towline_slots_busy{namespace="default"}': 2,
            }
        )
        self.go()
        self.towline("wait", "g", status=1)
        self.towline("retry", "g")
        self.towline("wait", "g", status=1)
        self.expect(
            {
                series("tasks_waiting"): 0,
                series("tasks_running"): 0,
                series("tasks_finished_total", outcome="succeeded"): 8,
                series("tasks_finished_total", outcome="failed"): 5,
                series("task_failures_total", reason="dependency_failed"): 1,
                series("task_retries_total", cause="failure"): 4,
                series("task_retries_total", cause="request"): 2,
                series("task_run_seconds_count"): 12,
            }
        )
        self.assertGreater(self.metrics()["towline_commit_seconds_count"], 0)

    def test_bulk_tasks_are_counted_and_charted(self):
        self.serve()
        self.towline("map", "--handler", "absent", "--group", "a", "--detach", stdin="x\n" * 5)
        self.worker("w")
        self.towline("map", "--handler", "echo", stdin=lines(range(50000)))
        self.expect(
            {
                series("tasks_waiting", "absent"): 5,
                series("tasks_waiting", "echo"): 0,
                series("tasks_running", "echo"): 0,
                series("tasks_finished_total", "echo", outcome="succeeded"): 50000,
                series("task_latency_seconds_count", "echo"): 50000,
            }
        )
        self.until(lambda: any(point["succeeded"] for point in self.api("overview")["history"]))
        self.towline("release", "a")
        self.expect({series("tasks_waiting", "absent"): 0})

    def test_labels_are_bounded_and_groups_are_paged(self):
        self.serve()
        self.worker("w")
        self.towline("submit", "--group", "g", "--handler", AWKWARD, "x")
        self.towline("map", "--group", "done", "--handler", "echo", stdin="x\n")
        submit = f"towline submit --address {self.address} --group g$i --handler h$i x"
        self.finish(self.spawn(["sh", "-ec", f"for i in $(seq 0 259); do {submit}; done"]))
        waiting = {k: v for k, v in self.metrics().items() if k.startswith("towline_tasks_waiting")}
        self.assertEqual((len(waiting), sum(waiting.values())), (257, 261))
        self.assertIn(
            series("tasks_waiting", AWKWARD.replace("\\", "\\\\").replace('"', '\\"')), waiting
        )

        names, page = [], {"next_page_token": ""}
        while not names or page["next_page_token"]:
            page = self.api("groups", size=100, page=page["next_page_token"])
            names += [group["name"] for group in page["groups"]]
        self.assertEqual(names, [f"g{i}" for i in reversed(range(260))] + ["g", "done"])
        self.assertEqual(self.api("groups", name="g")["groups"][0]["name"], "g")

    def test_bytes_that_are_not_utf8_are_question_marks(self):
        self.serve()
        self.worker("w")
        self.towline("map", "--group", "g", "--json", "echo", stdin=b'"caf\xe9\n')
        task = self.api("task", id=self.group_id("g"), index=0)
        self.assertEqual(task["input"]["data"], {"size": 5, "text": '"caf?', "cut": 0})
        self.assertEqual(task["output"]["stdout"]["text"], '"caf?\n')
        self.assertEqual(task["task"]["index"], "0")  # Though it is the field's default.

    def test_failures_are_read_from_the_store_and_from_blobs(self):
        self.serve()
        self.worker("w")
        script = '[ $0 = 0 ] && seq 900000; echo "out $0"; echo "bad $0" >&2; exit 3'
        self.towline(
            "map",
            "--group",
            "g",
            "--detach",
            "--",
            "sh",
            "-c",
            script,
            "{}",
            stdin=lines(range(25)),
        )
        self.until(lambda: self.group("g")["failed"] == 25)
        self.server.destroy()
        self.serve("--cache-mib", "1")
        group = self.group_id("g")
        first = self.api("group", id=group)
        second = self.api("group", id=group, page=first["next_page_token"])
        indices = [int(task["index"]) for task in first["failures"] + second["failures"]]
        self.assertEqual((sorted(indices), second["next_page_token"]), (list(range(25)), ""))
        for index in [0, 7]:
            task = self.api("task", id=group, index=index)
            self.assertEqual(task["input"]["data"]["text"], str(index))
            self.assertEqual(task["command"]["argv"], ["sh", "-c", script, "{}"])
            self.assertEqual(task["output"]["exit_code"], 3)
            self.assertEqual(task["output"]["stderr"]["text"], f"bad {index}\n")
            self.assertTrue(task["output"]["stdout"]["text"].endswith(f"out {index}\n"))
            self.assertEqual(task["output"]["stdout"]["cut"] > 6_000_000, index == 0)
