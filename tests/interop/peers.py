"""The commands of the same client, worker and node in each language."""

import os
import sys
from pathlib import Path

from fixture import TOWLINE
from support import PythonTest

ROOT = Path(__file__).absolute().parents[2]
CPP_PEER = Path(os.environ.get("TOWLINE_PEER") or TOWLINE.parents[1] / "tests/interop/peer")

# For the part "client", "worker" or "node". Only `make test-interop` provides the last two.
COMMANDS = {
    "C++": lambda part: [CPP_PEER, part],
    "Python": lambda part: [sys.executable, ROOT / "tests/interop/peer.py", part],
    "Node.js": lambda part: ["node", ROOT / f"examples/node/{part}.js"],
    "Go": lambda part: [ROOT / f".build/go/{part}"],
}


class PeerTest(PythonTest):
    """Has a coordinator, which its processes find by their environment."""

    def setUp(self):
        path = os.environ["PATH"]
        super().setUp()
        self.serve()
        self.env["PATH"] += f":{path}"
        self.env["TOWLINE_ADDRESS"] = self.address
        self.env["TOWLINE_TOKEN"] = (self.home / ".config/towline/token").read_text().strip()

    def peer(self, language, part, **options):
        return self.spawn(COMMANDS[language](part), **options)
