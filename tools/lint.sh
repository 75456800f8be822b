#!/bin/bash
# Runs the linters, and prints "PASS NAME" or "FAIL NAME" for each that had files to check.
#
#   tools/lint.sh           every file that git does not ignore
#   tools/lint.sh PATH...   these files and folders, with the generated headers of the last build
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "$0")")")
paths=()
for path; do
  paths+=("$(realpath --canonicalize-existing --relative-to="$root" "$path")")
done
cd "$root"
PATH=$PATH:$(tools/deps.sh lint)

files=()
while IFS= read -r -d '' file; do
  [[ ! -f $file ]] || files+=("$file")
done < <(git ls-files -z --cached --others --exclude-standard -- "${paths[@]}")
if ((${#files[@]} == 0)); then
  echo "git lists no files to check." >&2
  exit 1
fi

status=0

# check NAME PATTERN COMMAND...: runs COMMAND with the files whose paths match PATTERN.
check() {
  local name=$1 pattern=$2 matches
  shift 2
  mapfile -t matches < <(printf '%s\n' "${files[@]}" | grep -P "$pattern")
  ((${#matches[@]} > 0)) || return 0
  if "$@" "${matches[@]}"; then
    echo "PASS $name"
  else
    echo "FAIL $name"
    status=1
  fi
}

# shellcheck disable=SC2317  # `check` calls these.
{
  buf_lint() { buf lint proto; }
  buf_format() { buf format --diff --exit-code proto; }
  go_format() { ! gofmt -d "$@" 2>&1 | grep .; }
  go_vet() { examples/go/go.sh vet; }
  types() { python/stubs.sh && mypy --strict --no-error-summary --cache-dir=/dev/null "$@"; }

  tidy() {
    if ((${#paths[@]} == 0)); then
      bazel query --noshow_progress 'kind(genrule, //...)' |
        xargs bazel build --noshow_progress --show_result=0 || return
    fi
    # Each unit costs ten seconds, so a folder at the top is one. Those apart are large, or define
    # names that their neighbours do.
    local apart='server/core|tests/(client|fuzz|server/core|simulation|worker)'
    printf '%s\n' "$@" | awk -v pattern="^($apart|[^/]*)/" '
      { match($0, pattern); unit = substr($0, 1, RLENGTH) }
      { files[unit] = files[unit] " " $0; ++count[unit] }
      END { for (unit in files) print count[unit] files[unit] }' |
      sort -rn | cut -d ' ' -f 2- | xargs -L 1 -P "$(nproc)" tools/tidy.sh
  }
}

check clang-format '\.(cc|h)$' clang-format-19 --dry-run --Werror
check buf-lint '^proto/' buf_lint
check buf-format '^proto/' buf_format
built_in=$(printf -- '-native-%s,' cc-{binary,common,info,library,test} py sh-test)
check buildifier '(\.bazel|\.bzl|WORKSPACE)$' buildifier -mode=check -lint=warn \
  -warnings="${built_in%,}"
check ruff-check '\.py$' ruff check --quiet --no-cache
check ruff-format '\.py$' ruff format --quiet --no-cache --diff
check mypy '^(?!tests/).*\.py$' types
check biome '\.js$' biome ci --colors=off --error-on-warnings
check gofmt '\.go$' go_format
check go-vet '\.go$' go_vet
check shellcheck '(\.sh|^tools/bazel|^\.ci/run)$' shellcheck
check clang-tidy '\.cc$' tidy
exit "$status"
