#!/bin/sh
# Usage: expect_output.sh PROGRAM LINE...
# Passes if the program succeeds and prints exactly these lines.
set -eu

program=$1
shift
actual=$("$program")
expected=$(printf '%s\n' "$@")
if [ "$actual" != "$expected" ]; then
  printf 'expected:\n%s\nbut %s printed:\n%s\n' "$expected" "$program" "$actual" >&2
  exit 1
fi
