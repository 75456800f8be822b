"""Prints "PASS NAME" or "FAIL NAME" for each test case that ran, from Bazel's test.xml files."""

import sys
from pathlib import Path
from xml.etree import ElementTree


def main(test_logs: Path) -> None:
    for report in sorted(test_logs.resolve().rglob("test.xml")):
        for case in ElementTree.parse(report).iter("testcase"):
            marks = {child.tag for child in case}
            if "skipped" in marks or case.get("status") == "notrun":
                continue
            verdict = "FAIL" if marks & {"failure", "error"} else "PASS"
            print(verdict, f"{case.get('classname', '')}.{case.get('name')}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
