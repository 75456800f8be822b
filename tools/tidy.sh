#!/bin/bash
# Runs clang-tidy on C++ files, from the top of the checkout. A clean result is remembered until the
# file, a header that it includes, the flags, the configuration or clang-tidy changes.
set -euo pipefail

flags=(-std=c++20 -I. -Ibazel-bin -Ibazel-bin/proto)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/towline/tidy
version=$(clang-tidy-19 --version | grep version)
unit=$(mktemp --suffix=.cc)
trap 'rm -f "$unit"' EXIT
mkdir -p "$cache"

stamp_of() {
  local rule inputs
  rule=$(g++ "${flags[@]}" -M -MT '' "$1") || return
  read -r -d '' -a inputs <<< "${rule//[:\\]/}" || true
  { echo "${flags[*]}" && echo "$version" && sha256sum .clang-tidy "${inputs[@]}"; } |
    sha256sum | cut -d ' ' -f 1
}

# Nearly all the time goes into the system's headers, so the files are checked as one unit. Company
# can cause errors, as when two files define one name, so a file that has some is checked again
# alone.
check() {
  local file findings status=0 others=() accused=()
  for file; do
    # Each program's main gets a name of its own.
    printf '#undef main\n#define main main_%s  // NOLINT\n#include "%s"  // NOLINT\n' \
      "${file//[^a-z]/_}" "$file"
  done > "$unit"
  if findings=$(clang-tidy-19 --quiet --config-file=.clang-tidy "$unit" -- "${flags[@]}" \
    -ferror-limit=0 2>&1); then
    for file; do touch "$cache/${stamps[$file]}"; done
    return
  fi
  if (($# == 1)); then
    echo "$findings"
    return 1
  fi
  for file; do
    if grep -q "$file:.*: error: " <<< "$findings"; then
      accused+=("$file")
    else
      others+=("$file")
    fi
  done
  if grep -q 'clang-diagnostic-error' <<< "$findings"; then
    check "${@:1:$#/2}" || status=1
    check "${@:$#/2+1}" || status=1
  elif grep -q '\.h:[0-9:]* error: ' <<< "$findings"; then
    echo "$findings"
    status=1
  else
    for file in "${others[@]}"; do touch "$cache/${stamps[$file]}"; done
    for file in "${accused[@]}"; do check "$file" || status=1; done
  fi
  return "$status"
}

declare -A stamps
unchecked=()
for file; do
  stamps[$file]=$(stamp_of "$file")
  [[ -e $cache/${stamps[$file]} ]] || unchecked+=("$file")
done
((${#unchecked[@]} == 0)) || check "${unchecked[@]}"
