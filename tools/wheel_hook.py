"""Hatchling's build hook: adds the `towline` binary, its notices and the stubs to the wheel.

It builds the binary, unless $TOWLINE_PREBUILT is the path of one.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin import interface  # type: ignore[import-not-found]

_PART_OF_GLIBC = re.compile(r"lib(c|dl|m|pthread|rt)\.so\.\d+|ld-linux.*")


def platform_tag(binary: Path) -> str:
    """manylinux with the oldest glibc that will do, unless the binary needs other libraries."""
    headers = subprocess.check_output(["objdump", "--private-headers", binary], text=True)
    plain = sysconfig.get_platform().replace("-", "_")
    versions = [int(minor) for minor in re.findall(r"\bGLIBC_2\.(\d+)", headers)]
    libraries = re.findall(r"\bNEEDED +(\S+)", headers)
    if not versions or not all(map(_PART_OF_GLIBC.fullmatch, libraries)):
        return plain
    return plain.replace("linux", f"manylinux_2_{max(versions)}")


def build(root: Path, scratch: Path) -> Path:
    """pip builds in a clone that it then deletes, so no server or output may outlive this."""
    remedy = "On Debian, `make deps` in a checkout of Towline installs what the build needs."
    if not shutil.which("bazel"):
        raise RuntimeError(f"Building the towline binary needs Bazel. {remedy}")
    bazel = ["bazel", "--batch", f"--output_base={scratch}/bazel"]
    command = [*bazel, "build", "--symlink_prefix=/", "//cli:towline"]
    if subprocess.call(command, cwd=root) != 0:
        raise RuntimeError(f"Bazel could not build the towline binary. {remedy}")
    return next(scratch.glob("bazel/execroot/*/bazel-out/*-opt/bin/cli/towline"))


class Hook(interface.BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="towline-wheel-")
        root, scratch = Path(self.root), Path(self._scratch.name)

        binary = scratch / "stripped"
        built = os.environ.get("TOWLINE_PREBUILT") or build(root, scratch)
        subprocess.check_call(["strip", "-o", binary, built])
        binary.chmod(0o755)
        # An installer puts the files of this folder beside `python`, and so on PATH.
        name = f"towline-{self.metadata.version}"
        files = {str(binary): f"{name}.data/scripts/towline"}

        # An installation from source, on another system, passes the binary on to nobody.
        if Path("/etc/debian_version").exists():
            notices = scratch / "THIRD_PARTY_NOTICES"
            notices.write_bytes(subprocess.check_output([root / "tools/package/notices.sh"]))
            files[str(notices)] = f"{name}.dist-info/licenses/{notices.name}"
        else:
            print("This wheel lacks the notices of the libraries in its binary.", file=sys.stderr)

        if version == "editable":
            subprocess.check_call([root / "python/stubs.sh"])
        else:
            subprocess.check_call([root / "python/stubs.sh", scratch])
            files[str(scratch / "towline/v1")] = "towline/v1"

        build_data["force_include"].update(files)
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag(binary)}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
        os.chmod(artifact_path, 0o644)  # Debian's Hatchling leaves it private.
