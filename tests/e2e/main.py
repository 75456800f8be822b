#!/usr/bin/python3 -B
"""Runs one module of end-to-end tests, and reports each case to Bazel.

bazel test //tests/e2e:map_test --test_filter=PART_OF_A_NAME
TOWLINE=bazel-bin/cli/towline tests/e2e/main.py map_test [PART_OF_A_NAME]
"""

import os
import sys
import time
import unittest
from xml.etree import ElementTree


class Report(unittest.TextTestResult):
    """Also collects the results in JUnit's format."""

    suite = ElementTree.Element("testsuite")

    def problems(self):
        return {"failure": self.failures, "error": self.errors, "skipped": self.skipped}

    def startTest(self, test):
        super().startTest(test)
        self.start = time.monotonic()
        self.before = {tag: len(entries) for tag, entries in self.problems().items()}

    def stopTest(self, test):
        super().stopTest(test)
        classname, _, name = test.id().rpartition(".")
        seconds = f"{time.monotonic() - self.start:.2f}"
        case = ElementTree.SubElement(
            self.suite, "testcase", classname=classname, name=name, time=seconds
        )
        for tag, entries in self.problems().items():
            for _, text in entries[self.before[tag] :]:
                # XML cannot hold control characters.
                ElementTree.SubElement(case, tag).text = "\n".join(map(ascii, text.splitlines()))


def main(module, part=None):
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{part or os.environ.get('TESTBRIDGE_TEST_ONLY', '')}*"]
    runner = unittest.TextTestRunner(verbosity=2, resultclass=Report)
    result = runner.run(loader.loadTestsFromName(module))
    if path := os.environ.get("XML_OUTPUT_FILE"):
        Report.suite.set("name", module)
        ElementTree.ElementTree(Report.suite).write(path, encoding="utf-8")
    return 0 if result.wasSuccessful() and result.testsRun > 0 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
