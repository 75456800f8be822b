#!/bin/sh
# Usage: bandit_test.sh TOWLINE BANDIT
# Passes if three processes, which begin by playing at random, end up playing the best arm.
set -eu

unset TOWLINE_ADDRESS
"$1" run --size 3 --role 0=collector --role 1=learner --role 2=evaluator -- "$2" \
  > "$TEST_TMPDIR/output"
printf '%s\n' 'at first: 0.45 a game' 'learnt: over 0.75 a game, on arm 2' |
  diff - "$TEST_TMPDIR/output"
