"""The handlers of instances_test.py."""

import itertools
import os
import pathlib
import time

import towline


@towline.handler("log")
class Log:
    def __init__(self):
        self.entries = []

    def add(self, entry: str):
        self.entries.append(entry)
        return len(self.entries)

    def read(self):
        return self.entries


@towline.handler
def numbers(first: int, count: int, end: str = ""):
    yield from itertools.islice(itertools.count(first), count if count >= 0 else None)
    if end == "raise":
        raise OSError("the disk is gone")
    if end == "die":
        os._exit(1)


@towline.handler
def square(index: int):
    """Notes its start. Item 0 waits for the file `go`, and item 5 fails."""
    with open("started", "a") as log:
        print(index, file=log)
    while index == 0 and not pathlib.Path("go").exists():
        time.sleep(0.01)
    return index * index + 0 // (index - 5)
