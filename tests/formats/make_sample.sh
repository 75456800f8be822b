#!/bin/bash
# Adds the folder tests/formats/NAME. It needs PostgreSQL, which `make test` installs.
set -euo pipefail

cd "$(dirname "$0")/../.."
export SAMPLE=${1:?give the name of the new sample, such as v2}
export TOWLINE=${TOWLINE:-bazel-bin/cli/towline}
python/stubs.sh
PYTHONPATH=tests/formats exec tests/python/run.py make_sample
