"""The store behind PgBouncer in transaction mode, where each statement can get another session."""

import os
import shutil
import socket
import subprocess

from fixture import TowlineTest, lines
from postgres import PASSWORD, Postgres, programs

SETTINGS = """
[databases]
postgres = host=127.0.0.1 port={database_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = md5
auth_file = users
pool_mode = transaction
server_round_robin = 1
"""

# Notes the setting under which each write to a table commits.
WATCH_COMMITS = """
CREATE TABLE seen (name text, setting text);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  INSERT INTO public.seen VALUES (TG_TABLE_NAME, current_setting('synchronous_commit'));
  RETURN NULL;
END $$;
"""
WATCH_TABLE = """
CREATE CONSTRAINT TRIGGER note AFTER INSERT OR DELETE ON {} INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION note();
"""
TABLES = ["towline_blob_pieces", "towline_blobs", "towline_rows"]


class PgBouncerTest(TowlineTest):
    def setUp(self):
        super().setUp()
        self.postgres = self.enterContext(Postgres())

    def pool(self, *settings):
        host, port = self.reserve_address().split(":")
        folder = self.postgres.folder
        text = SETTINGS.format(database_port=self.postgres.port, port=port) + lines(settings)
        (folder / "pgbouncer.ini").write_text(text)
        (folder / "users").write_text(f'"towline" "{PASSWORD}"\n')
        # Like PostgreSQL, it refuses to run as root.
        user = ["-u", self.postgres.user] if os.geteuid() == 0 else []
        self.pooler = self.spawn([shutil.which("pgbouncer"), *user, "pgbouncer.ini"], cwd=folder)

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex((host, int(port))) == 0

        self.until(listens, self.pooler)
        self.url = self.postgres.url.replace(f":{self.postgres.port}/", f":{port}/")

    def coordinator(self, *flags):
        address = self.reserve_address()
        server = self.start("serve", "--listen", address, "--store", self.url, *flags, local=True)
        self.until(lambda: server.out.endswith("\n") or server.poll() is not None, server)
        self.assertIn("listening", server.out, server.err)
        self.address = server.address = address
        return server

    def pooled_sql(self, statement):
        argv = [programs() / "psql", "-XAtq", "-c", statement, self.url]
        return subprocess.check_output(argv, text=True).strip()

    def run_a_task_with_a_blob(self, group):
        self.towline("submit", "--group", group, "--", "seq", 1_000_000)
        self.assertEqual(self.towline("wait", group).out, lines(range(1, 1_000_001)))

    def assert_never_reset(self, server):
        self.assertEqual(self.postgres.sql("SELECT epoch FROM towline_lease"), "1", server.err)

    def commit_settings(self, default):
        self.postgres.sql(f"ALTER ROLE towline SET synchronous_commit = {default}")
        # Every transaction starts from the defaults, as it does on a session that is new.
        self.pool("server_reset_query_always = 1")
        self.coordinator()
        self.postgres.sql(WATCH_COMMITS + "".join(map(WATCH_TABLE.format, TABLES)))
        self.worker("a")
        self.run_a_task_with_a_blob("g")
        return self.postgres.sql("SELECT DISTINCT name, setting FROM seen ORDER BY name").split()

    def test_every_commit_waits_for_the_disk(self):
        self.assertEqual(self.commit_settings("off"), [f"{table}|on" for table in TABLES])

    def test_a_stricter_setting_is_kept(self):
        expected = [f"{table}|remote_apply" for table in TABLES]
        self.assertEqual(self.commit_settings("remote_apply"), expected)

    def test_a_shared_session_is_neither_changed_nor_relied_on(self):
        self.postgres.sql("ALTER ROLE towline SET synchronous_commit = off")
        self.pool("default_pool_size = 1")
        server = self.coordinator("--lease", "1m")
        self.worker("a")
        self.pooled_sql("SET search_path = ''")  # As pg_dump does.
        self.run_a_task_with_a_blob("g")
        self.assertEqual(self.pooled_sql("SHOW synchronous_commit"), "off")
        self.assert_never_reset(server)

    def test_a_search_path_that_the_pooler_drops_is_refused(self):
        self.pool("ignore_startup_parameters = options")
        self.postgres.sql("CREATE SCHEMA mine")
        url = f"{self.url}?options=-csearch_path%3Dmine"
        self.towline("serve", "--store", url, local=True, status=3, says="ALTER ROLE")
        self.postgres.sql("ALTER ROLE towline SET search_path = mine")
        self.pool()
        self.coordinator()
        schemas = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'towline%'"
        self.assertEqual(self.postgres.sql(schemas), "mine")

    def test_idle_connections_may_be_closed_on_either_side(self):
        self.postgres.sql("ALTER ROLE towline SET idle_session_timeout = '300ms'")
        self.pool("client_idle_timeout = 1")
        server = self.coordinator("--lease", "1h")
        self.worker("a")
        self.until(lambda: self.pooler.err.count("because: client_idle_timeout") >= 2, self.pooler)
        self.run_a_task_with_a_blob("g")
        self.assert_never_reset(server)

    def test_a_standby_takes_over(self):
        self.pool()
        active, standby = self.coordinator(), self.coordinator()
        self.address = f"{active.address},{standby.address}"
        self.worker("a")
        self.run_a_task_with_a_blob("g")
        active.destroy()
        self.until(lambda: "Serving" in standby.err, standby)
        self.assertEqual(self.towline("wait", "g").out, lines(range(1, 1_000_001)))
        self.run_a_task_with_a_blob("h")
