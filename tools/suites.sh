#!/bin/bash
# Runs modules of Python tests that need more than Bazel gives them, on the last build's binary, and
# prints "PASS NAME" or "FAIL NAME" for each case. Run it from the top of the checkout.
#
#   tools/suites.sh PATH_OF_PYTHON FILE...
set -euo pipefail

python=$1
shift
reports=$(mktemp -d)
trap 'rm -rf "$reports"' EXIT
export TOWLINE=${TOWLINE:-bazel-bin/cli/towline}

# Only a suite that fails shows its output.
run_suite() {
  local module report
  module=$(basename "$1" .py)
  report=$reports/$module
  mkdir "$report"
  if ! PYTHONPATH=$(realpath "$(dirname "$1")") XML_OUTPUT_FILE=$report/test.xml \
    timeout --foreground 1800 "$python" -B tests/python/run.py "$module" > "$report/log" 2>&1; then
    cat "$report/log"
    touch "$reports/failed"
  fi
}

python/stubs.sh
for file; do
  while (($(jobs -pr | wc -l) >= $(nproc))); do wait -n; done
  run_suite "$file" &
done
wait
"$python" tools/list_test_cases.py "$reports"
[[ ! -e $reports/failed ]]
