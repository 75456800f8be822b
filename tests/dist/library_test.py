"""C++ projects outside the checkout, built as docs/cpp.md says, on this checkout's last commit."""

import os
import re
import subprocess
from pathlib import Path

from fixture import TowlineTest

ROOT = Path(__file__).absolute().parents[2]

IMAGE_PROTO = """
syntax = "proto3";
message Image { int32 width = 1; }
"""

CLIENT_AND_WORKER = """
#include <iostream>

#include "client/client.h"
#include "image.pb.h"
#include "worker/worker.h"

int main() {
  towline::Worker worker;
  absl::Status status = worker.Handle<Image, int>("halve", [](const Image& image) {
    if (image.width() % 2 != 0) throw std::runtime_error("odd");
    return image.width() / 2;
  });
  if (!status.ok() || !worker.Start().ok()) return 1;

  std::vector<Image> images(3);
  for (int i = 0; i < 3; ++i) images[i].set_width(10 + i);
  towline::Client client = towline::Client::Connect("").value();
  const auto halves = client.Map<int>("halve", images).value();
  for (const towline::Result<int>& half : halves) std::cout << (half.ok() ? *half : -1) << "\\n";
}
"""


def snippet(title):
    """The code block of docs/cpp.md whose first line is a comment that begins with `title`."""
    manual = (ROOT / "docs/cpp.md").read_text()
    [block] = re.findall(rf"^```\w+\n(# {title}.*?)^```$", manual, re.MULTILINE | re.DOTALL)
    return block


class ProjectTest(TowlineTest):
    def build(self, *argv, cwd=None, **variables):
        """It has the real home, for Bazel's cache, and no time limit, since it compiles."""
        process = self.spawn(argv, env=os.environ | variables, cwd=cwd or self.home)
        self.assertEqual(process.wait(), 0, process.out + process.err)

    def output(self, *argv, **options):
        return self.finish(self.spawn(argv, **options)).out


class Installed(ProjectTest):
    def install_from_clone(self, prefix):
        clone = self.home / "clone"
        self.build("git", "clone", ROOT.as_uri(), clone)
        try:
            self.build("make", "install", f"PREFIX={prefix}", cwd=clone)
        finally:
            self.build("bazel", "clean", "--expunge", cwd=clone)  # Also ends its server.
        self.build("rm", "-rf", clone)

    def test_make_install_serves_the_shell_cmake_and_pkg_config(self):
        self.install_from_clone(self.home / "first prefix")
        prefix = (self.home / "first prefix").rename(self.home / "moved")
        self.assertEqual(os.listdir(prefix / "include"), ["towline"])
        self.assertTrue((prefix / "include/towline/v1/coordinator.proto").exists())
        mapped = self.output(prefix / "bin/towline", "map", "expr", "1", "+", stdin="1\n2\n")
        self.assertEqual(mapped, "2\n3\n")

        quickstart = (ROOT / "examples/quickstart.cc").read_text()
        with self.subTest("CMake"):
            (self.home / "app.cc").write_text(quickstart)
            (self.home / "CMakeLists.txt").write_text(snippet("CMakeLists.txt"))
            self.build("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
            self.build("cmake", "--build", "build")
            self.assertEqual(self.output(self.home / "build/app"), "1\n4\n9\n16\n")

        with self.subTest("pkg-config, with every header and all of the archive"):
            headers = [path.relative_to(prefix / "include") for path in prefix.rglob("*.h")]
            includes = "".join(f'#include "{header}"\n' for header in headers)
            (self.home / "app.cc").write_text(includes + quickstart)
            (self.home / "common").mkdir()
            (self.home / "common/status.h").write_text("#error This is the project's own.\n")
            whole = f"-Wl,--whole-archive,{prefix}/lib/libtowline.a,--no-whole-archive"
            command = snippet("With PKG_CONFIG_PATH").replace("app.cc", f"-I. app.cc {whole}")
            self.build("sh", "-c", command, PKG_CONFIG_PATH=f"{prefix}/lib/pkgconfig")
            self.assertEqual(self.output(self.home / "app"), "1\n4\n9\n16\n")


class Workspace(ProjectTest):
    def test_depends_through_git_repository(self):
        commit = subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True)
        workspace = snippet("WORKSPACE").replace("file:///path/to/towline", ROOT.as_uri())
        project = self.home / "project"
        project.mkdir()
        (project / "WORKSPACE").write_text(workspace.replace("COMMIT", commit.strip()))
        (project / "BUILD.bazel").write_text(snippet("BUILD.bazel"))
        (project / "image.proto").write_text(IMAGE_PROTO)
        (project / "app.cc").write_text(CLIENT_AND_WORKER)

        # Bazel would download its own rules, as in any workspace.
        stand_ins = (ROOT / "tools/build/offline").iterdir()
        offline = [f"--override_repository={folder.name}={folder}" for folder in stand_ins]
        bazel = [ROOT / "tools/bazel", "--batch", f"--output_base={self.home}/bazel"]
        self.build(*bazel, "build", *offline, "//:app", cwd=project)

        self.serve()
        halves = self.output(project / "bazel-bin/app", env={"TOWLINE_ADDRESS": self.address})
        self.assertEqual(halves, "5\n-1\n6\n")
