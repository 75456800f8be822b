"""Tab in real shells on a terminal, and what a slip of the finger gets."""

import os
import pty
import select
import shutil
import unittest

from fixture import TowlineTest

# What is typed before Tab, and the line that it becomes.
CASES = {
    "subm": "submit",
    "--vers": "--version",
    "map --retry-f": "map --retry-failed",
    "map -j 2 --group map --dry": "map -j 2 --group map --dry-run",
    "map --data fol": "map --data folder",
    "map --data=fol": "map --data=folder",
    "map --address host:1 --send fil": "map --address host:1 --send file.txt",
    "map --group fil": "map --group fil",
    "map -- sha256s": "map -- sha256sum",
    "map -j 2 sha256s": "map -j 2 sha256sum",
    "map -- sha256sum fil": "map -- sha256sum file.txt",
    "map -- sha256sum --dry": "map -- sha256sum --dry",
    "worker --gp": "worker --gpus",
    "queue reo": "queue reopen",
    "queue get q --cou": "queue get q --count",
    "pipeline run fil": "pipeline run file.txt",
}


class CompletionTest(TowlineTest):
    maxDiff = None

    def check(self, shell, setup):
        for name in ["file.txt", "folly.txt"]:
            (self.home / name).touch()
        (self.home / "folder").mkdir()
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        self.addCleanup(os.close, theirs)
        # The leader of a session that opens a terminal is controlled by it.
        on_terminal = ["sh", "-c", 'exec "$@" <> "$0" >&0 2>&0', os.ttyname(theirs)]
        self.spawn([*on_terminal, *shell], env={"TERM": "xterm"})
        lines = self.home / "lines"
        lines.touch()

        def enter(keys):
            def has_run():
                while select.select([ours], [], [], 0)[0]:
                    os.read(ours, 65536)
                return len(lines.read_text()) > len(before)

            before = lines.read_text()
            os.write(ours, f"{keys}\n".encode())
            self.until(has_run)
            return lines.read_text()[len(before) :].rstrip("\n/=")

        enter(setup + '; towline() { printf "%s\\n" "$*" >> lines; }; towline')
        self.assertEqual({typed: enter(f"towline {typed}\t") for typed in CASES}, CASES)

    def test_bash(self):
        self.check(["bash", "--norc"], "source <(towline completion bash)")

    @unittest.skipUnless(shutil.which("zsh"), "zsh is not installed")
    def test_zsh_as_installed(self):
        (self.home / "_towline").write_text(self.towline("completion", "zsh", local=True).out)
        self.check(["zsh", "-f"], "fpath=(~ $fpath); autoload compinit; compinit -u")

    def test_slips_get_a_suggestion(self):
        for arguments, hint in {
            ("stauts",): "did you mean status?",
            ("--address", "a:1", "status"): "flags come after the subcommand",
            ("map", "--retires", "2", "true"): "did you mean --retries?",
            ("workers", "--jsno"): "did you mean --json?",
            ("drain", "--adress", "a:1"): "did you mean --address?",
        }.items():
            self.towline(*arguments, local=True, status=2, says=hint)
