#!/usr/bin/python3 -B
"""Runs one module of the Python package's tests.

bazel test //tests/python:client_test --test_filter=PART_OF_A_NAME
python/stubs.sh; TOWLINE=bazel-bin/cli/towline tests/python/run.py client_test [PART_OF_A_NAME]
"""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    # Links are not followed: under Bazel, only the runfiles have the generated stubs.
    root = Path(__file__).absolute().parents[2]
    sys.path[:1] = [str(root / folder) for folder in ("tests/python", "tests/e2e", "python")]
    sys.exit(importlib.import_module("main").main(*sys.argv[1:]))
