#!/bin/bash
# Seeds give the same runs in another process, where addresses and hash tables' orders differ.
set -euo pipefail

simulate=$1
first=$("$simulate" 5000 300)
second=$("$simulate" 5000 300)
grep 'trace hash' <<< "$first"
diff <(echo "$first") <(echo "$second")
