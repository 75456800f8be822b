#!/bin/sh
# Usage: files_test.sh SHARDED_INDEX DATA_LOADER
# Runs the two examples that read files.
set -eu

index=$PWD/$1
loader=$PWD/$2
cd "$TEST_TMPDIR"
printf 'Tow the line.\nA long line\n' >a.txt
printf 'no\nsuch\nlong rope' >b.txt
seq 1000 >c.txt

{
  "$index" line,long,boat a.txt b.txt
  "$loader" a.txt b.txt c.txt
  "$index" line a.txt absent.txt 2>&1 || echo "status $?"
  "$loader" c.txt absent.txt 2>&1 || echo "status $?"
} >actual
diff - actual <<'END'
line: a.txt:1 a.txt:2
long: a.txt:2 b.txt:3
boat:
epoch 1: 1005 lines in 34 batches
epoch 2: 1005 lines in 34 batches
UNKNOWN: NOT_FOUND: cannot read absent.txt
status 1
UNKNOWN: NOT_FOUND: cannot read absent.txt
status 1
END
