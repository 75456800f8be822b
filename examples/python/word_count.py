"""Counts the words of files, with a task that starts a child for each part of its text.

towline serve &
python -m towline.worker word_count.py &
python word_count.py FILE...
"""

import collections
import re
import sys
from pathlib import Path

import towline

LINES_PER_PART = 1000


@towline.handler
def count_part(text: str) -> dict[str, int]:
    return collections.Counter(re.findall(r"\w+", text.casefold()))


@towline.handler
def count(text: str, task: towline.TaskContext) -> dict[str, int]:
    lines = text.splitlines()
    starts = range(0, len(lines), LINES_PER_PART)
    parts = ["\n".join(lines[start : start + LINES_PER_PART]) for start in starts]
    total: collections.Counter[str] = collections.Counter()
    # The task waits without its slot, so even a single process is enough.
    for result in task.map("count_part", parts, returns=dict):
        total.update(result.value)
    return total


if __name__ == "__main__":
    with towline.Client() as client:
        texts = [Path(name).read_bytes() for name in sys.argv[1:]]
        for name, result in zip(
            sys.argv[1:], client.map("count", texts, returns=dict), strict=True
        ):
            print(name, collections.Counter(result.value).most_common(3))
