#!/bin/bash
# Runs clang-tidy on one C++ file, from the top of the checkout. A clean result is remembered until
# the file, a header that it includes, the flags, the configuration or clang-tidy changes.
set -euo pipefail

file=$1
flags=(-std=c++20 -I. -Ibazel-bin -Ibazel-bin/proto)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/towline/tidy

rule=$(g++ "${flags[@]}" -M -MT '' "$file")
read -r -d '' -a inputs <<< "${rule//[:\\]/}" || true
key=$({
  echo "${flags[*]}"
  clang-tidy-19 --version | grep version
  sha256sum .clang-tidy "${inputs[@]}"
} | sha256sum | cut -d ' ' -f 1)
[[ ! -e $cache/$key ]] || exit 0

if ! findings=$(clang-tidy-19 --quiet "$file" -- "${flags[@]}" 2>&1); then
  echo "$findings"
  exit 1
fi
mkdir -p "$cache"
touch "$cache/$key"
