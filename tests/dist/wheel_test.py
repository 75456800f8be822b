"""The wheel in dist/, and `pip install` from git, outside the checkout. See `make test-dist`."""

import contextlib
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from fixture import TowlineTest

ROOT = Path(__file__).absolute().parents[2]

PROGRAM = """
import towline
from towline._base.binary import find_binary
from towline.v1 import coordinator_pb2_grpc

with towline.Executor(2) as pool:
    print(sum(pool.map(lambda x: x * x, range(1000))), towline.__file__, find_binary())
"""


class Wheel(TowlineTest):
    def setUp(self):
        super().setUp()
        [self.wheel] = ROOT.glob("dist/*.whl")
        self.env["PATH"] = "/usr/bin:/bin"
        self.venv = self.home / "venv"
        self.python = self.venv / "bin/python"
        # pip and the dependencies are the system's.
        venv = [sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", self.venv]
        self.finish(self.spawn(venv))

    def pip_install(self, *arguments):
        """It has the real home, for Bazel's cache, and no time limit, since it may compile."""
        pip = [self.python, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir", "install"]
        env = os.environ | {"TMPDIR": self.env["TMPDIR"], "PYTHONPATH": ""}
        flags = ["--no-index", "--no-build-isolation", "--no-deps", "--ignore-installed"]
        process = self.spawn([*pip, *flags, *arguments], env=env)
        self.assertEqual(process.wait(), 0, process.out + process.err)

    def check_installation(self, prefix, env=None):
        """An Executor finds the binary even though it is not on PATH."""
        total, package, binary = self.finish(
            self.spawn([self.python, "-c", PROGRAM], env=env)
        ).out.split()
        self.assertEqual(int(total), sum(x * x for x in range(1000)))
        self.assertTrue(Path(package).is_relative_to(prefix), package)
        self.assertEqual(Path(binary), prefix / "bin/towline")

        path = {"PATH": f"{prefix}/bin:/usr/bin:/bin"}
        cli = self.spawn(["towline", "map", "--", "expr", "{}", "+", "1"], "1\n2\n", env=path)
        self.assertEqual(self.finish(cli).out, "2\n3\n")

    def test_installs_in_an_environment(self):
        self.pip_install(self.wheel)
        self.check_installation(self.venv)
        version = self.finish(self.spawn([self.venv / "bin/towline", "--version"])).out.split()[1]
        self.assertEqual(version, self.wheel.name.split("-")[1])

    def test_installs_in_a_folder(self):
        folder = self.home / "folder"
        self.pip_install("--target", folder, self.wheel)
        self.check_installation(folder, {"PYTHONPATH": str(folder)})

    def test_installs_from_git_and_leaves_nothing_behind(self):
        self.pip_install(f"git+{ROOT.as_uri()}")
        self.assertEqual(os.listdir(self.env["TMPDIR"]), [])
        for command in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                self.assertNotIn(os.fsencode(self.home), command.read_bytes())
        self.check_installation(self.venv)

    def test_has_the_stubs_and_their_types(self):
        names = set(self.enterContext(zipfile.ZipFile(self.wheel)).namelist())
        protos = [proto.stem for proto in ROOT.glob("proto/towline/v1/*.proto")]
        stubs = {f"towline/v1/{proto}_pb2.{end}" for proto in protos for end in ("py", "pyi")}
        self.assertLessEqual({"towline/py.typed", "towline/v1/worker_pb2_grpc.py", *stubs}, names)

    def test_the_binary_is_stripped_and_needs_what_the_tag_says(self):
        wheel = self.enterContext(zipfile.ZipFile(self.wheel))
        [name] = [name for name in wheel.namelist() if name.endswith("/towline")]
        binary = wheel.extract(name, self.home)
        elf = subprocess.check_output(["readelf", "--wide", "-S", "-d", "-V", binary], text=True)
        self.assertNotRegex(elf, r"\.symtab|\.debug_")
        self.assertLessEqual(set(re.findall(r"NEEDED.*\[lib(.*?)\.so", elf)), {"c", "m"})
        glibc = max(map(int, re.findall(r"GLIBC_2\.(\d+)", elf)))
        tag = f"py3-none-manylinux_2_{glibc}_{os.uname().machine}"
        self.assertTrue(self.wheel.name.endswith(f"-{tag}.whl"), self.wheel.name)
        self.assertLessEqual(glibc, 35, "the wheel would not install on Ubuntu 22.04")
