"""Today's binary opens what each version of the format has stored, and finishes the work in it."""

import contextlib
import json
import re
import shutil
import sqlite3
import subprocess
from pathlib import Path

from fixture import TOWLINE
from postgres import Postgres, programs
from steps import SAMPLES, StepTest


def samples():
    return sorted(steps.parent for steps in SAMPLES.glob("*/steps.jsonl"))


def known_part(answer, stored):
    """Leaves out the fields that were added since `stored` was."""
    if isinstance(answer, dict) and isinstance(stored, dict) and "error" not in answer:
        return {name: known_part(answer.get(name), stored[name]) for name in stored}
    if isinstance(answer, list) and isinstance(stored, list) and len(answer) == len(stored):
        return list(map(known_part, answer, stored))
    return answer


def query(folder, sql):
    with contextlib.closing(sqlite3.connect(folder / "towline.db")) as database:
        return [row[0] for row in database.execute(sql)]


def records(folder):
    secret = [file.read_bytes() for file in folder.glob("secrets/*")]
    return query(folder, "SELECT record FROM rows WHERE length(record) > 0") + secret


def first_field_number(message):
    """Of an encoded message. It is below 2,048."""
    return (message[0] if message[0] < 0x80 else message[0] & 0x7F | message[1] << 7) >> 3


class FormatsTest(StepTest):
    maxDiff = None

    @classmethod
    def setUpClass(cls):
        cls.postgres = cls.enterClassContext(Postgres())

    def folder_of(self, sample):
        """Returns a copy that can be written, whatever the sample's own modes."""
        folder = next(self.logs)
        for file in filter(Path.is_file, (sample / "data").rglob("*")):
            copy = folder / file.relative_to(sample / "data")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return folder

    def database_of(self, sample):
        quiet = "SET client_min_messages = warning"
        self.postgres.sql(f"{quiet}; DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        flags = ["-Xq", "-v", "ON_ERROR_STOP=1", "-f", sample / "postgres.sql"]
        subprocess.check_output([programs() / "psql", *flags, self.postgres.url])
        return self.postgres.url

    def replay(self, sample, *store):
        self.address = self.reserve_address()
        server = self.start("serve", "--no-auth", "--listen", self.address, *store, local=True)
        self.until(lambda: server.out.endswith("\n") or server.poll() is not None, server)
        self.assertIn("listening", server.out, server.err)
        for number, line in enumerate((sample / "steps.jsonl").read_text().splitlines(), 1):
            step = json.loads(line)
            answer = known_part(self.answer(step), step["answer"])
            self.assertEqual(answer, step["answer"], f"{sample.name}/steps.jsonl:{number}")
        server.destroy()

    def test_each_data_folder_opens_whole(self):
        for sample in samples():
            self.replay(sample, "--data", self.folder_of(sample))

    def test_each_postgresql_dump_opens_whole(self):
        for sample in samples():
            self.replay(sample, "--store", self.database_of(sample))

    def test_a_new_sample_can_be_made(self):
        sample = self.home / "new"
        argv = [SAMPLES.parent / "python/run.py", "make_sample"]
        env = {"SAMPLE": str(sample), "TOWLINE": str(TOWLINE), "PYTHONPATH": str(SAMPLES)}
        self.finish(self.spawn(argv, env=env))
        self.replay(sample, "--data", self.folder_of(sample))

    def todays_version(self):
        self.serve().terminate()
        self.finish(self.server)
        return query(self.home / "data", "PRAGMA user_version")[0]

    def test_every_version_has_a_sample(self):
        stored = {query(self.folder_of(sample), "PRAGMA user_version")[0] for sample in samples()}
        self.assertEqual(stored, set(range(1, self.todays_version() + 1)), "see docs/storage.md")

    def test_every_kind_of_record_has_a_sample(self):
        source = (SAMPLES.parents[1] / "server/core/base/records.proto").read_text()
        kinds = re.findall(r"(\w+) = (\d+);", re.search(r"oneof kind {[^}]*}", source)[0])
        stored = {
            first_field_number(record)
            for sample in samples()
            for record in records(self.folder_of(sample))
        }
        missing = [name for name, number in kinds if int(number) not in stored]
        self.assertEqual(missing, [], "see docs/storage.md")
        self.assertEqual(len(stored), len(kinds))

    def test_a_newer_version_is_refused_and_left_as_it_is(self):
        today = self.todays_version()
        says = f"format version {today + 1}, and this Towline reads up to {today}; use a newer"
        refused = {"local": True, "status": 3, "says": says}
        serve = ["serve", "--listen", self.address]

        folder = self.folder_of(samples()[0])
        query(folder, f"PRAGMA user_version = {today + 1}")
        before = (folder / "towline.db").read_bytes()
        self.towline(*serve, "--data", folder, **refused)
        self.towline("status", "--data", folder, **refused)
        self.towline("backup", "--data", folder, "copy", **refused)
        self.assertEqual((folder / "towline.db").read_bytes(), before)

        url = self.database_of(samples()[0])
        self.postgres.sql(f"UPDATE towline_lease SET format_version = {today + 1}")
        before = self.postgres.sql("TABLE towline_lease")
        self.towline(*serve, "--store", url, **refused)
        self.assertEqual(self.postgres.sql("TABLE towline_lease"), before)
