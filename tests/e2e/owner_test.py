"""One coordinator to a data folder, where machines share the folder but not their locks."""

import contextlib
import shutil
import signal
import socket
import sqlite3
import subprocess

from fixture import HOLD, TowlineTest, lines

LEASE = ["--lease", "1s"]


class OwnerTest(TowlineTest):
    def setUp(self):
        super().setUp()
        self.data = self.home / "data"

    def use(self, subcommand, *arguments, folder="data", **options):
        return self.towline(subcommand, "--data", folder, *arguments, local=True, **options)

    def groups(self, folder="data"):
        return sorted(g["name"] for g in self.use("status", "--json", folder=folder).objects)

    def serve_a_group(self):
        self.serve(*LEASE)
        self.towline("submit", "--group", "g", "true")
        return self.server

    def move_owner(self, **changes):
        """Makes the owner look as it does from another machine: its locks are not to be seen."""
        (record,) = self.data.glob("owner/*/record")
        fields = dict(line.split("=", 1) for line in record.read_text().splitlines())
        edited = self.home / "edited"
        fields |= {"host": "far", "boot": "another", "disk": "shared", **changes}
        edited.write_text(lines(f"{key}={value}" for key, value in fields.items()))
        edited.replace(record)
        (self.data / "lock").unlink()
        (self.data / "lock").touch()

    def files(self):
        """Every file that only the owner may change, and what would show a change."""
        paths = [*self.data.glob("towline.db*"), *self.data.glob("blobs/**/*")]
        paths += [*self.data.glob("owner/*"), *self.data.glob("socket")]
        return {path: path.lstat().st_ino for path in paths}

    def assert_refuses_to_look(self, says):
        before = self.files()
        looks = [["status"], ["logs", "g"], ["wait", "g"], ["backup", "copy"]]
        looks.append(["migrate", "--store", f"postgresql://{self.reserve_address()}/none"])
        for look in looks:
            self.use(*look, status=3, says=says)
        self.assertEqual(self.files(), before)

    def assert_refuses_to_serve(self, says):
        self.use("serve", "--listen", self.reserve_address(), status=3, says=says)


class LiveOwner(OwnerTest):
    def test_keeps_the_folder_without_its_lock_file_even_if_it_is_suspended(self):
        owner = self.serve_a_group()
        (self.data / "lock").unlink()
        self.assert_refuses_to_serve(f"(process {owner.pid} on ")
        owner.send_signal(signal.SIGSTOP)
        self.assert_refuses_to_serve(f"(process {owner.pid} on ")
        owner.send_signal(signal.SIGCONT)
        self.towline("submit", "--group", "g", "true")
        self.assertNotIn("The store failed", owner.err)

    def test_on_another_machine_is_left_alone(self):
        owner = self.serve_a_group()
        self.move_owner(lease="1m")
        says = f"(process {owner.pid} on far); run this command on that machine"
        self.assert_refuses_to_serve(says)
        self.use("map", "true", stdin="a\n", status=3, says=says)
        self.assert_refuses_to_look(says)
        self.towline("submit", "--group", "g", "true")

    def test_is_not_taken_for_dead_because_it_has_the_same_host_name(self):
        self.serve_a_group()
        self.move_owner(host=socket.gethostname(), lease="1m")
        self.assert_refuses_to_serve("another coordinator is using")

    def test_a_map_on_another_machine_keeps_its_link(self):
        flags = ["--data", "data", "--group", "g"]
        job = self.start("map", *flags, "sh", "-c", HOLD, stdin="a\n", local=True)
        self.await_started(1)
        self.move_owner(lease="1m")
        self.use("status", status=3, says="on far")
        # A folder of the same name and content, but without the lock on the folder itself.
        self.data.rename(self.home / "locked")
        self.data.mkdir()
        for path in (self.home / "locked").iterdir():
            path.rename(self.data / path.name)
        self.assert_refuses_to_look("on far")
        self.assertTrue((self.data / "socket").is_socket())
        self.assertIsNone(job.poll())


class SilentOwner(OwnerTest):
    def test_is_not_deposed_by_a_look_and_goes_on_when_it_wakes(self):
        owner = self.serve_a_group()
        owner.send_signal(signal.SIGSTOP)
        self.move_owner()
        self.assert_refuses_to_look("on it, or delete ")
        owner.send_signal(signal.SIGCONT)
        self.towline("submit", "--group", "g", "true")

    def test_is_deposed_by_serve_and_then_acknowledges_and_harms_nothing(self):
        old = self.serve_a_group()
        old.send_signal(signal.SIGSTOP)
        self.move_owner()
        late = self.start("submit", "--patience", "1s", "--group", "late", "true")
        self.address = self.reserve_address()
        self.assertIn(f"over from process {old.pid} on far", self.serve().err)
        self.towline("submit", "--group", "h", "true")

        before = self.files()
        old.send_signal(signal.SIGCONT)
        self.finish(late, 3)
        self.finish(old, 3, says="was taken over")
        self.assertEqual(self.files(), before)

        self.towline("submit", "--group", "i", "true")
        self.server.destroy()
        self.assertEqual(self.groups(), ["g", "h", "i"])

    def test_is_deposed_by_a_map(self):
        self.serve_a_group().destroy()
        self.move_owner()
        self.assertEqual(self.use("map", "--group", "h", "echo", stdin="a\n").out, "a\n")
        self.assertEqual(self.groups(), ["g", "h"])

    def test_a_map_that_loses_its_folder_fails_without_waiting_out_its_patience(self):
        flags = ["--data", "data", "--patience", "1h"]
        job = self.start("map", *flags, "sh", "-c", HOLD, stdin="a\n", local=True)
        self.await_started(1)
        shutil.rmtree(self.data / "owner")
        self.finish(job, 3, says="taken over")

    def test_may_be_the_owner_of_what_looks_like_a_copy(self):
        self.serve_a_group()
        self.move_owner()
        shutil.copytree(self.data, self.home / "copy")
        self.use("status", folder="copy", status=3, says="on it, or delete ")
        shutil.rmtree(self.home / "copy/owner")
        self.assertEqual(self.groups("copy"), ["g"])
        self.towline("submit", "--group", "g", "true")

    def test_deleting_the_record_of_a_busy_owner_loses_nothing_that_it_acknowledged(self):
        self.serve()
        self.worker("w")
        flags = ["--group", "g", "--patience", "100ms", "--handler", "echo"]
        numbers = self.spawn(["seq", 10**9], stdout=subprocess.PIPE)
        busy = self.start("map", *flags, stdin=numbers.stdout)
        self.until(lambda: busy.out, busy)
        (self.data / "lock").unlink()
        shutil.rmtree(self.data / "owner")
        (group,) = self.use("status", "--json").objects
        self.finish(self.server, 3, says="taken over")
        self.finish(busy, 3)
        self.assertGreaterEqual(group["succeeded"], len(busy.out.splitlines()))
        with contextlib.closing(sqlite3.connect(self.data / "towline.db")) as database:
            self.assertEqual(database.execute("PRAGMA integrity_check").fetchall(), [("ok",)])


class NoManualStep(OwnerTest):
    def assert_opens_in_place(self):
        inode = (self.data / "towline.db").stat().st_ino
        self.assertNotIn("silent", self.use("status").err)
        self.assertEqual((self.data / "towline.db").stat().st_ino, inode)
        self.assertEqual(self.groups(), ["g"])

    def test_after_kill_9(self):
        self.serve_a_group().destroy()
        self.assert_opens_in_place()

    def test_after_a_clean_stop_nothing_ties_the_folder_to_its_machine(self):
        self.serve_a_group().terminate()
        self.finish(self.server)
        self.assertFalse((self.data / "owner").exists())
        self.assert_opens_in_place()

    def test_a_disk_that_comes_back_under_another_host_name_and_boot(self):
        self.serve_a_group().destroy()
        (record,) = self.data.glob("owner/*/record")
        if "disk=local" not in record.read_text():
            self.skipTest("/tmp is not on a local disk")
        self.move_owner(disk="local", device="0")
        self.assert_opens_in_place()

    def test_after_a_reboot_on_a_shared_filesystem(self):
        self.serve_a_group().destroy()
        self.move_owner(host=socket.gethostname())
        self.use("backup", "copy")
        self.assertEqual((self.groups("copy"), self.groups()), (["g"], ["g"]))

    def test_a_record_that_power_loss_has_emptied(self):
        self.serve_a_group().destroy()
        (record,) = self.data.glob("owner/*/record")
        record.write_bytes(b"")
        self.assertEqual(self.groups(), ["g"])
