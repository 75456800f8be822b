"""The tarball and the .deb in dist/, and the notices in all packages. See `make test-dist`."""

import re
import subprocess
import tarfile
import zipfile
from pathlib import Path

from fixture import TOWLINE, TowlineTest

ROOT = Path(__file__).absolute().parents[2]


def ask(*argv):
    return subprocess.check_output(argv, text=True).strip()


def linked_packages():
    """Debian's packages of the static libraries that the linker was given."""
    flags = "".join(path.read_text() for path in TOWLINE.parent.glob("towline-*.params"))
    names = set(re.findall(r"(?:^|,)-l(?::lib)?([\w+]+)", flags, re.MULTILINE)) - {"dl", "m"}
    archives = [Path(ask("g++", f"-print-file-name=lib{name}.a")).resolve() for name in names]
    return {line.split(":")[0] for line in ask("dpkg-query", "--search", *archives).splitlines()}


class Packages(TowlineTest):
    def setUp(self):
        super().setUp()
        [self.deb] = ROOT.glob("dist/*.deb")
        self.version = ask(TOWLINE, "--version").split()[1]

    def check_installation(self, prefix):
        path = {"PATH": f"{prefix}/bin:/usr/bin:/bin"}
        towline = prefix / "bin/towline"
        mapped = self.spawn([towline, "map", "--", "expr", "{}", "+", "1"], "1\n2\n", env=path)
        self.assertEqual(self.finish(mapped).out, "2\n3\n")

        protos = [f"towline/v1/{proto.name}" for proto in ROOT.glob("proto/towline/v1/*.proto")]
        self.finish(self.spawn(["protoc", "-I", prefix / "include", "-o", "all.pb", *protos]))
        completion = f". {prefix}/share/bash-completion/completions/towline && complete -p towline"
        self.finish(self.spawn(["bash", "-c", completion], env=path))
        for unit in ("towline-coordinator.service", "towline-worker.service"):
            self.assertTrue((prefix / "lib/systemd/system" / unit).exists(), unit)
        self.check_notices((prefix / "share/doc/towline/THIRD_PARTY_NOTICES").read_text())

    def check_notices(self, notices):
        packages = linked_packages()
        self.assertIn("libgrpc-dev", packages)
        texts = [Path(f"/usr/share/doc/{package}/copyright") for package in packages]
        texts += [Path("/usr/share/common-licenses", name) for name in ("Apache-2.0", "LGPL-2.1")]
        self.assertEqual([text for text in texts if text.read_text().strip() not in notices], [])

    def test_tarball(self):
        [path] = ROOT.glob(f"dist/towline-{self.version}-*.tar.gz")
        with tarfile.open(path) as tarball:
            self.assertEqual({(file.uid, file.mode & 0o022) for file in tarball}, {(0, 0)})
        prefix = self.home / "prefix"
        prefix.mkdir()
        self.finish(self.spawn(["tar", "-xf", path, "-C", prefix, "--strip-components=1"]))
        self.check_installation(prefix)
        self.assertTrue((prefix / "share/doc/towline/LICENSE").exists())

    def test_deb_installs_and_goes_without_a_trace(self):
        root = self.home / "root"
        (root / "var/lib/dpkg").mkdir(parents=True)
        forced = "--force-depends,not-root,script-chrootless,bad-path"
        dpkg = ["dpkg", f"--root={root}", f"--log={self.home}/dpkg.log", forced]
        self.finish(self.spawn([*dpkg, "--install", self.deb]))
        self.assertEqual(self.finish(self.spawn([*dpkg, "--verify", "towline"])).out, "")
        self.check_installation(root / "usr")
        self.assertTrue((root / "usr/share/zsh/vendor-completions/_towline").exists())
        self.assertEqual(list(root.rglob("*.wants")), [], "a unit is enabled")

        self.finish(self.spawn([*dpkg, "--purge", "towline"]))
        self.assertEqual([path.name for path in root.iterdir()], ["var"])

    def test_deb_depends_on_what_the_binary_needs(self):
        self.assertEqual(ask("dpkg-deb", "--field", self.deb, "Version"), self.version)
        glibc = max(map(int, re.findall(r"GLIBC_2\.(\d+)", ask("readelf", "-V", TOWLINE))))
        self.assertEqual(ask("dpkg-deb", "--field", self.deb, "Depends"), f"libc6 (>= 2.{glibc})")

    def test_wheel_has_the_notices(self):
        [path] = ROOT.glob("dist/*.whl")
        notices = f"towline-{self.version}.dist-info/licenses/THIRD_PARTY_NOTICES"
        self.check_notices(self.enterContext(zipfile.ZipFile(path)).read(notices).decode())
