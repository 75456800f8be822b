"""Takes docs/dashboard.png of a real cluster at work. It runs for $SECONDS_OF_WORK, or 5 minutes.

TOWLINE=bazel-bin/cli/towline tests/e2e/main.py screenshot
"""

import os
import time
from pathlib import Path

from chromium import Chromium
from fixture import lines
from web import WebTest

PICTURE = Path(__file__).parents[2] / "docs/dashboard.png"

THUMBNAIL = (
    "case $0 in *37.jpg) echo \"convert: improper image header '$0'\" >&2; exit 1; esac; sleep 0.6"
)


class Screenshot(WebTest):
    def job(self, group, items, script, *flags):
        flags = ["--group", group, "--detach", *flags, "--", "sh", "-c", script, "{}"]
        self.towline("map", *flags, stdin=lines(items))

    def test_take(self):
        seconds = int(os.environ.get("SECONDS_OF_WORK", "300"))
        self.serve()
        self.worker("cpu-1", slots=8)
        self.worker("gpu-1", "--label", "gpu=a100", "--resource", "gpu=4", slots=4)
        self.job("nightly-etl", range(seconds * 5), "sleep 0.5")
        self.job("train-sweep", range(seconds // 2), "sleep 12", "--resource", "gpu=1")
        time.sleep(seconds * 0.25)
        self.worker("cpu-2", slots=8)
        self.job("thumbnails", (f"photos/{n:05}.jpg" for n in range(seconds * 28)), THUMBNAIL)
        time.sleep(seconds * 0.3)
        self.worker("cpu-3", slots=8)
        self.towline(
            "map", "--group", "embeddings", "--handler", "embed", "--detach", stdin="x\n" * 500
        )
        time.sleep(seconds * 0.25)
        self.job("transcode", range(seconds * 5), "sleep 1.5", "--retries", "2")
        time.sleep(seconds * 0.2)
        browser = Chromium(self)
        browser.open()
        browser.see("thumbnails")
        for _ in range(30):  # Rates take a while, and each request needs an answer from here.
            time.sleep(0.5)
            browser.text()
        PICTURE.write_bytes(browser.screenshot(1280, 955))
