#!/bin/bash
# Starts a coordinator and two workers, and has them take the checksums of this checkout's sources.
#
#   tools/demo.sh PATH_OF_TOWLINE
set -euo pipefail

towline=$(readlink -f "$1")
scratch=$(mktemp -d)
processes=()

# Stops the workers before their coordinator, so that they can say goodbye.
clean_up() {
  local process
  for process in "${processes[@]}"; do
    kill "$process" 2> /dev/null || true
    wait "$process" || true
  done
  rm -rf "$scratch"
}
trap clean_up EXIT

say() { printf '\n$ %s\n' "$*"; }

unset TOWLINE_TOKEN TOWLINE_NAMESPACE
export TOWLINE_TOKEN_FILE=$scratch/token

say towline serve --listen 127.0.0.1:0 --data "$scratch/data" '&'
mkfifo "$scratch/ready"
"$towline" serve --listen 127.0.0.1:0 --data "$scratch/data" > "$scratch/ready" &
processes=($!)
read -r ready < "$scratch/ready"
echo "$ready"
export TOWLINE_ADDRESS=${ready#listening on }

for name in left right; do
  say towline worker --exec --slots 1 --name "$name" '&'
  "$towline" worker --exec --slots 1 --name "$name" 2> "$scratch/$name.log" &
  processes=($! "${processes[@]}")
done
if ! timeout 60 "$towline" workers --wait 2 > /dev/null; then
  cat "$scratch"/*.log >&2
  exit 1
fi

find -L . -name 'bazel-*' -prune -o -type f \( -name '*.cc' -o -name '*.h' -o -name '*.proto' \) \
  -print | sort > "$scratch/files"
say 'towline map --group demo -- sha256sum {} < files'
"$towline" map --address "$TOWLINE_ADDRESS" --group demo -- sha256sum {} \
  < "$scratch/files" > "$scratch/sums"
head -n 5 "$scratch/sums"
echo ...

say towline status
"$towline" status
say towline workers
"$towline" workers

xargs -d '\n' sha256sum < "$scratch/files" | cmp - "$scratch/sums"
if "$towline" workers --json | grep -q '"succeeded":0[,}]'; then
  echo "One of the workers ran nothing." >&2
  exit 1
fi
printf '\nBoth workers took part. All %d checksums are right, and in input order.\n' \
  "$(wc -l < "$scratch/sums")"
