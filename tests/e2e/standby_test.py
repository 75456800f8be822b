"""Coordinators on PostgreSQL: one is active, and the other takes over."""

import signal
import subprocess
import time
from unittest import mock

from fixture import TowlineTest, lines
from postgres import PASSWORD, Postgres
from proxy import Proxy

ITEMS = 600

# Notes its item, and from half-way on waits for the file `go`.
TASK = f'echo "$0" >> started; while [ "$0" -ge {ITEMS // 2} -a ! -e go ]; do sleep 0.02; done'


class PostgresTest(TowlineTest):
    @classmethod
    def setUpClass(cls):
        cls.postgres = cls.enterClassContext(Postgres())

    def setUp(self):
        super().setUp()
        self.url = self.postgres.new_schema()
        self.schema = self.url.rpartition("%3D")[2]

    def coordinator(self, url=None, *arguments):
        """Starts one on the database, and leaves its address in its `address`."""
        flags = ["--listen", self.reserve_address(), "--store", url or self.url]
        server = self.start("serve", *flags, *arguments, local=True)
        self.until(lambda: server.out.endswith("\n") or server.poll() is not None, server)
        self.assertRegex(server.out, r"^listening on \S+\n$", server.err)
        server.address = server.out.split()[-1]
        return server

    def ask(self, server):
        """Returns what one coordinator says to `workers`."""
        process = self.start("workers", "--address", server.address, local=True)
        process.wait()
        return process.err if process.returncode else "active"


class StandbyTest(PostgresTest):
    def setUp(self):
        super().setUp()
        self.link = Proxy(self.postgres.port)  # From the active coordinator to the database.
        self.addCleanup(self.link.close)
        direct = f"127.0.0.1:{self.postgres.port}"
        self.active = self.coordinator(self.url.replace(direct, self.link.address))
        self.standby = self.coordinator()
        self.address = f"{self.active.address},{self.standby.address}"

    def survive(self, fault):
        """Runs a Map with `fault` in its middle. Every item must run once and give one result."""
        for name in "ab":
            self.worker(name)
        command = ["sh", "-c", TASK + '; echo "$0"', "{}"]
        job = self.start("map", "--group", "g", "--", *command, stdin=lines(range(ITEMS)))
        self.await_started(ITEMS // 2 + 1)
        began = time.monotonic()
        fault()
        self.go()
        self.await_started(ITEMS // 2 + 50)
        print(f"{self.id()}: work resumed after {time.monotonic() - began:.1f} s")
        self.assertEqual(self.finish(job).out, lines(range(ITEMS)))
        self.assertEqual(self.group("g")["succeeded"], ITEMS)
        self.assertEqual(sorted(map(int, self.words("started"))), list(range(ITEMS)))

    def test_takes_over_after_kill_9(self):
        self.assertIn(
            f"the active coordinator is process {self.active.pid}", self.ask(self.standby)
        )
        self.survive(self.active.destroy)

    def test_a_frozen_coordinator_wakes_as_the_standby(self):
        def freeze():
            self.active.send_signal(signal.SIGSTOP)
            self.until(lambda: self.ask(self.standby) == "active", self.standby)

        self.survive(freeze)
        self.active.send_signal(signal.SIGCONT)
        self.assertNotEqual(self.ask(self.active), "active")
        self.until(lambda: "standby" in self.ask(self.active), self.active)
        self.standby.terminate()
        self.until(lambda: self.ask(self.active) == "active", self.active)
        self.assertEqual(self.towline("wait", "g").out, lines(range(ITEMS)))

    def test_rides_through_a_crash_of_postgresql(self):
        def restart():
            self.postgres.stop()
            self.postgres.start()

        self.survive(restart)

    def test_rides_through_a_cut_of_its_connections_to_the_database(self):
        self.survive(self.link.cut)

    def test_keeps_its_lease_when_only_the_connection_for_that_is_cut(self):
        def lease(column):
            return self.postgres.sql(f"SELECT {column} FROM {self.schema}.towline_lease")

        epoch, application = lease("epoch"), lease("application")
        renewer = f"application_name = '{application}' AND query LIKE '%SET expires%'"
        end = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {renewer}"
        self.until(lambda: self.postgres.sql(end))
        expires = lease("expires")
        self.until(lambda: lease("expires") != expires, self.active)
        self.assertEqual((lease("epoch"), self.ask(self.active)), (epoch, "active"))

    def test_a_coordinator_that_loses_sight_of_the_database_gives_way(self):
        def silence():
            self.link.flowing.clear()
            self.until(lambda: self.ask(self.standby) == "active", self.standby)
            self.assertNotEqual(self.ask(self.active), "active")

        self.survive(silence)
        self.link.flowing.set()  # What it has sent meanwhile arrives now.
        self.until(lambda: "the active coordinator is" in self.ask(self.active), self.active)
        self.assertEqual(self.towline("wait", "g").out, lines(range(ITEMS)))

    def test_a_large_output_is_there_for_the_standby(self):
        self.worker("a")
        self.towline("submit", "--group", "g", "--", "seq", 1_000_000)
        expected = self.towline("wait", "g").out
        self.assertGreater(len(expected), 6 << 20)
        self.active.terminate()
        self.until(lambda: self.ask(self.standby) == "active", self.standby)
        self.assertEqual(self.towline("wait", "g").out, expected)


class SessionTest(PostgresTest):
    """What the server does to sessions, and what it sets for them."""

    def serve_with(self, setting, *flags):
        self.server = self.coordinator(f"{self.url}%20-c{setting.replace('=', '%3D')}", *flags)
        self.address = self.server.address
        self.towline("submit", "--group", "fleeting", "--no-durable", "true")

    def lease(self, column):
        return self.postgres.sql(f"SELECT {column} FROM {self.schema}.towline_lease")

    def await_time_outs(self):
        sessions = "SELECT 1 FROM pg_stat_activity WHERE application_name = '{}'"
        sessions = sessions.format(self.lease("application"))
        self.until(lambda: not self.postgres.sql(sessions))

    def test_connections_that_time_out_while_idle_cost_nothing(self):
        self.serve_with("idle_session_timeout=500ms", "--lease", "1h")
        self.worker("a")
        for group in "gh":
            self.await_time_outs()
            self.towline("submit", "--group", group, "--", "seq", 1_000_000)
            self.assertEqual(self.towline("wait", group).out, lines(range(1, 1_000_001)))
        self.towline("wait", "fleeting")
        self.assertEqual(self.lease("epoch"), "1")

    def test_a_time_out_that_crosses_a_commit_on_the_wire_costs_nothing(self):
        link = Proxy(self.postgres.port)
        self.addCleanup(link.close)
        self.url = self.url.replace(f"127.0.0.1:{self.postgres.port}", link.address)
        self.serve_with("idle_session_timeout=2s", "--lease", "1h")
        link.flowing.clear()
        self.await_time_outs()
        with mock.patch.object(link.flowing, "wait", wraps=link.flowing.wait) as held:
            submit = self.start("submit", "--group", "g", "true")
            self.until(lambda: held.called, submit)
        link.flowing.set()
        self.finish(submit)
        self.assertEqual(self.lease("epoch"), "1", self.server.err)

    def test_a_stricter_isolation_level_does_no_harm(self):
        self.serve_with("default_transaction_isolation=serializable")
        self.worker("a")
        items = lines(range(500))
        self.assertEqual(self.towline("map", "--group", "g", "echo", stdin=items).out, items)
        self.assertEqual(self.lease("epoch"), "1", self.server.err)

    def test_the_log_names_the_cause_of_a_failed_commit(self):
        self.serve_with("statement_timeout=1min", "--lease", "1m")
        rows = f"ALTER TABLE {self.schema}.towline_rows"
        self.postgres.sql(f"{rows} ADD CONSTRAINT no_room CHECK (false) NOT VALID")
        self.start("submit", "--group", "g", "true")
        self.until(lambda: "The store failed" in self.server.err, self.server)
        self.assertRegex(self.server.err, "The store failed.*no_room")

    def test_a_server_that_has_lost_commits_is_read_again(self):
        """As a replica that was promoted would have."""
        self.serve_with("statement_timeout=1min", "--lease", "1h")
        self.towline("submit", "--group", "kept", "true")
        rows = f"{self.schema}.towline_rows"
        self.postgres.sql(f"CREATE TABLE {rows}_then AS TABLE {rows}")
        self.towline("submit", "--group", "lost", "true")
        self.postgres.sql(f"TRUNCATE {rows}; INSERT INTO {rows} TABLE {rows}_then")
        self.postgres.stop()
        self.postgres.start()
        self.towline("submit", "--group", "kept", "true")
        self.assertEqual([g["name"] for g in self.towline("status", "--json").objects], ["kept"])

    def test_the_length_of_the_lease_is_a_flag(self):
        self.coordinator(self.url, "--lease", "1h")
        self.assertEqual(self.lease("expires > now() + interval '50 min'"), "t")
        flags = ["--store", self.url, "--lease", "10ms"]
        self.towline("serve", *flags, local=True, status=2, says="from 1s to 1h")


class StoreUrlTest(PostgresTest):
    def refused(self, url, status, says):
        process = self.towline("serve", "--store", url, local=True, status=status, says=says)
        self.assertNotIn(PASSWORD, process.err)

    def test_an_error_names_its_cause_but_not_the_password(self):
        self.refused(self.url.replace(PASSWORD, PASSWORD + "x"), 3, "password authentication")
        for password in (f"{PASSWORD}%zz", f"x@{PASSWORD}", f"{PASSWORD}/x", f"1/{PASSWORD}"):
            self.refused(self.url.replace(PASSWORD, password), 3, "percent-encoded")
        self.refused(f"postgresql://u:{PASSWORD}@{self.reserve_address()}/d", 3, "refused")
        self.refused(f"mysql://u:{PASSWORD}@localhost/d", 2, "begins with postgresql://")

    def test_the_url_can_come_from_the_environment(self):
        self.coordinator()
        flags = ["--listen", self.address]
        other = self.start("serve", *flags, local=True, env={"TOWLINE_STORE": self.url})
        other.address = self.address
        self.until(lambda: "standby" in self.ask(other), other)


class CopyTest(PostgresTest):
    def setUp(self):
        super().setUp()
        self.serve()
        self.worker("a")
        self.towline("submit", "--group", "g", "--", "seq", 1_000_000)
        self.expected = self.towline("wait", "g").out

    def copy(self, subcommand, *arguments, **options):
        return self.towline(subcommand, "--data", "data", *arguments, local=True, **options)

    def test_a_backup_of_a_busy_coordinator_has_a_whole_prefix_of_its_work(self):
        numbers = self.spawn(["seq", 10**9], stdout=subprocess.PIPE)
        busy = self.start("map", "--group", "busy", "--handler", "echo", stdin=numbers.stdout)
        self.until(lambda: busy.out, busy)
        self.assertIn("1 blob", self.copy("backup", "copy").out)
        busy.destroy()
        self.copy("backup", "copy", status=3, says="already holds")

        look = {"local": True}
        self.assertEqual(self.towline("wait", "--data", "copy", "g", **look).out, self.expected)
        info = self.towline("status", "--data", "copy", "busy", "--json", **look).objects[0]
        self.assertGreater(info["succeeded"], 0)

    def test_migrate_moves_everything_once_the_coordinator_has_stopped(self):
        self.copy("migrate", "--store", self.url, status=3, says="another coordinator is using")
        self.server.destroy()
        self.copy("migrate", "--store", self.url)
        self.copy("migrate", "--store", self.url, status=3, says="already holds")
        self.address = self.coordinator().address
        self.assertEqual(self.towline("wait", "g").out, self.expected)

    def test_a_copy_that_failed_cannot_be_served_but_can_be_repeated(self):
        (blob,) = (path for path in (self.home / "data/blobs").iterdir() if path.is_file())
        content = blob.read_bytes()
        blob.write_bytes(content[::-1])
        self.copy("backup", "copy", status=3, says="is damaged")
        self.towline("serve", "--data", "copy", local=True, status=3, says="was interrupted")
        blob.write_bytes(content)
        self.copy("backup", "copy")
        self.assertEqual(self.towline("wait", "--data", "copy", "g", local=True).out, self.expected)
