"""Blobs as files: in the data folder, in another folder, and in a scratch store."""

import fcntl
import os
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

from any_store import Copies, DirectShelf, Elsewhere
from fixture import TOWLINE
from stock import MIB, BlobTest, Code, packet_pb2, pb, ref

# Writes a draft into the folder $1, and keeps its lock.
WRITER = """
import fcntl, signal, sys
with open(sys.argv[1] + "/" + sys.argv[2], "wb", buffering=0) as file:
    fcntl.flock(file, fcntl.LOCK_EX)
    file.write(b"content")
    print("written", flush=True)
    signal.pause()
"""

MOUNT = 'mount -t tmpfs -o size=40m tmpfs disk && exec "$@"'
ON_SMALL_DISK = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh"]


def can_mount():
    argv = [*ON_SMALL_DISK[:3], "mount", "-t", "tmpfs", "tmpfs", "/tmp"]
    return subprocess.run(argv, check=False).returncode == 0


class FilesTest(BlobTest):
    def setUp(self):
        super().setUp()
        self.serve()

    def damage(self, blob):
        self.path_of(blob).write_bytes(bytes(blob.size_bytes))

    def leftovers(self):
        uploads = Path(os.fsdecode(self.store.drafts)).parent
        return [name for _, _, names in os.walk(uploads) for name in names]


class DataFolder(DirectShelf, Copies, FilesTest):
    def test_the_draft_of_a_writer_that_is_killed_goes_and_that_of_a_slow_one_stays(self):
        argv = [sys.executable, "-c", WRITER, os.fsdecode(self.store.drafts)]
        for name in ("slow", "killed"):
            writer = self.spawn([*argv, name])
            self.until(lambda writer=writer: writer.out, writer)
        writer.destroy()
        self.until(lambda: self.leftovers() == ["slow"])
        self.install(ref(b"content"), "slow")
        self.assert_has(b"content")

    def test_only_a_plain_file_among_the_drafts_is_installed(self):
        blob = self.put(b"content")
        drafts = Path(os.fsdecode(self.store.drafts))
        for name in ("", f"../../{blob.sha256.hex()}", "a\0b"):
            self.assert_fails(Code.INVALID_ARGUMENT, self.install, ref(b"CONTENT"), name)
        (drafts / "link").symlink_to(self.path_of(blob))
        os.mkfifo(drafts / "pipe")
        for name in ("link", "pipe", "..", ".own"):
            self.assert_fails(Code.FAILED_PRECONDITION, self.install, ref(b"CONTENT"), name)
        self.assert_has(b"content")

    def test_it_signs_nothing(self):
        request = pb.SignReadRequest(blob=self.put(b"content"))
        self.assert_fails(Code.FAILED_PRECONDITION, self.blobs.SignRead, request)


class SharedFolder(DirectShelf, Elsewhere, FilesTest):
    def place_flags(self):
        return ["--blobs", self.home / "shared"]

    def count_blobs(self):
        return len(list((self.home / "shared").glob("*/" + "?" * 64)))

    def test_a_folder_that_is_gone_is_not_taken_for_an_empty_one(self):
        self.submit(self.put(b"content"))
        self.stop()
        (self.home / "shared").rename(self.home / "moved")
        for flags in ([], self.place_flags(), ["--blobs", "moved"]):
            self.assert_refuses_to_serve("--data", "data", *flags, says="that it is mounted")
        self.command("backup", "--data", "data", "copy", status=3, says="cannot read the blobs")
        self.serve("--claim-blobs", place=["--blobs", "moved"])
        self.restart(place=[])
        self.assert_has(b"content")
        self.stop()
        shutil.rmtree(self.home / "moved")
        self.serve("--drop-damaged", place=[])
        self.assertEqual(self.lease([ref(b"content")]), [False])
        self.assertEqual(self.group("g")["waiting"], 1)

    def test_a_folder_that_is_away_for_a_moment_loses_nothing(self):
        self.submit(blob := self.put(b"content"))
        shared, away = self.home / "shared", self.home / "away"
        shared.rename(away)
        shared.mkdir()
        for call in self.download, self.read, self.is_intact:
            self.assert_fails(Code.UNAVAILABLE, call, blob, says="not mounted")
        self.assert_fails(Code.UNAVAILABLE, self.upload, b"more", says="not mounted")
        away.rename(shared)
        self.assertEqual(self.lease([blob]), [True])
        self.assert_has(b"content")

    def test_a_move_drops_no_blob_for_a_fault_of_its_target(self):
        self.restart(place=["--blobs", "none"])
        contents = [os.urandom(9) for _ in range(200)]
        for data in contents:
            self.put(data)
        self.stop()
        flags = ["--no-auth", "--listen", "127.0.0.1:0", "--data", "data", "--drop-damaged"]
        mover = self.spawn([TOWLINE, "serve", *flags, *self.place_flags()])
        while not self.count_blobs():
            self.assertIsNone(mover.poll())
        (self.home / "shared").rename(self.home / "away")
        self.until(lambda: mover.out or mover.poll() is not None)
        mover.destroy()
        (self.home / "away").rename(self.home / "shared")
        self.serve(place=[])
        self.assert_has(*contents)

    def test_a_place_that_makes_no_sense_is_refused(self):
        for place, says in [
            ("gs://bucket", "takes a folder"),
            ("s3:/bucket", "takes a folder"),
            ("s3://", "s3://BUCKET"),
        ]:
            self.assert_refuses_to_serve("--data", "new", "--blobs", place, status=2, says=says)
        self.assertFalse((self.home / "new").exists())


class Scratch(FilesTest):
    def store_flags(self):
        return ["--scratch", self.home / "scratch"]

    def make(self, data):
        blob = packet_pb2.BlobRef(sha256=bytes(16) + os.urandom(16), size_bytes=len(data))
        self.assertEqual(self.lease([blob]), [True])
        self.path_of(blob).write_bytes(data)
        return blob

    def spares(self):
        return [int(name.split(b".")[0]) for name in os.listdir(self.store.spares)]

    def test_random_names_are_not_checked(self):
        self.assertFalse(self.store.syncs)
        blob = self.make(b"content")
        self.assertTrue(self.is_intact(blob))
        self.assertEqual(self.download(self.upload(b"CONTENT", blob)), b"CONTENT")
        self.assert_fails(Code.DATA_LOSS, self.upload, b"CONTENT", ref(b"content"))

    def test_only_a_file_without_readers_becomes_a_spare_one_and_not_for_long(self):
        read, linked, free = (self.make(bytes(size)) for size in (1, 2, 3))
        fcntl.flock(reader := self.enterContext(self.path_of(read).open("rb")), fcntl.LOCK_SH)
        os.link(self.path_of(linked), self.home / "link")
        self.lease(end=[read, linked])
        self.until(lambda: not self.is_stored(read) and not self.is_stored(linked))
        self.lease(end=[free])
        self.assertEqual(self.until(self.spares), [3])
        self.until(lambda: not self.leftovers())
        self.assertEqual(reader.read(), bytes(1))

    def test_spare_files_are_limited(self):
        blobs = [self.make(b"x") for _ in range(300)]
        self.lease(end=blobs)
        most = 0
        while any(self.path_of(blob).exists() for blob in blobs) or self.leftovers():
            # A listing can have both a file and the one that took its place.
            most = max(most, sum(map(os.path.exists, list(os.scandir(self.store.spares)))))
        self.assertIn(most, range(1, 257))


@unittest.skipUnless(can_mount(), "needs unshare and user namespaces")
class SmallDisk(BlobTest):
    def test_a_blob_waits_for_room_and_leaves_some_to_the_database(self):
        (self.home / "disk").mkdir()
        self.serve(store=["--data", "disk/data"], wrapper=ON_SMALL_DISK)
        self.assertEqual(self.store.reserved_bytes, 4 * MIB)
        self.assert_fails(Code.RESOURCE_EXHAUSTED, self.upload, bytes(37 * MIB), says="never fit")
        other = Path(f"/proc/{self.server.pid}/cwd/disk/other")
        other.write_bytes(bytes(30 * MIB))
        data = os.urandom(8 * MIB)
        for write in (self.upload, self.write):
            self.assert_fails(Code.UNAVAILABLE, write, data, says="no room")
        while self.succeeds(self.upload, os.urandom(MIB // 4)):
            pass
        self.towline("submit", "--group", "g", "true")
        other.unlink()
        self.assertEqual(self.download(self.upload(data)), data)
        self.assertNotIn("The store failed", self.server.err)
