#!/bin/bash
# Runs clang-tidy on C++ files, from the top of the checkout. A clean result is remembered until one
# of the files, a header that they include, the flags, the configuration or clang-tidy changes.
set -euo pipefail

flags=(-std=c++20 -I. -Ibazel-bin -Ibazel-bin/proto)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/towline/tidy
version=$(clang-tidy-22 --version | grep version)
unit=$(mktemp --suffix=.cc)
trap 'rm -f "$unit"' EXIT
mkdir -p "$cache"

# Most of a file's time goes into its headers, so the files are checked as one unit.
write_unit() {
  local file
  for file; do
    # Each program's main gets a name of its own.
    printf '#undef main\n#define main main_%s  // NOLINT\n#include "%s"  // NOLINT\n' \
      "${file//[^a-z]/_}" "$file"
  done > "$unit"
}

stamp_of_unit() {
  local rule inputs
  rule=$(g++ "${flags[@]}" -M -MT '' -x c++ - < "$unit") || return
  read -r -d '' -a inputs <<< "${rule//[:\\]/}" || true
  { echo "${flags[*]}" && echo "$version" && sha256sum .clang-tidy "${inputs[@]}"; } |
    sha256sum | cut -d ' ' -f 1
}

# Company can cause errors, as when two files define one name, so a file that has some is checked
# again alone.
check() {
  local file findings status=0
  write_unit "$@"
  findings=$(clang-tidy-22 --quiet --config-file=.clang-tidy "$unit" -- "${flags[@]}" \
    -ferror-limit=0 2>&1) && return
  if (($# > 1)) && grep -q 'clang-diagnostic-error' <<< "$findings"; then
    echo "Checking in halves, which is slower: $(grep -m 1 'clang-diagnostic-error' <<< "$findings")"
    check "${@:1:$#/2}" || status=1
    check "${@:$#/2+1}" || status=1
  elif (($# > 1)) && grep -q '\.cc:[0-9:]* error: ' <<< "$findings" &&
    ! grep -q '\.h:[0-9:]* error: ' <<< "$findings"; then
    for file; do
      ! grep -q "$file:.*: error: " <<< "$findings" || check "$file" || status=1
    done
  else
    echo "$findings"
    status=1
  fi
  return "$status"
}

write_unit "$@"
stamp=$cache/$(stamp_of_unit)
[[ -e $stamp ]] || check "$@"
touch "$stamp"
