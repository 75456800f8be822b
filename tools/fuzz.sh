#!/bin/bash
# Builds a fuzzer with libFuzzer, AddressSanitizer and UBSan, and runs it.
#
#   tools/fuzz.sh [LIBFUZZER_FLAG...]   Fuzzes, for three minutes unless a flag says otherwise.
#   tools/fuzz.sh FILE...               Runs these inputs once each.
#   tools/fuzz.sh input ...             The same for the readers of records, scripts and results,
#                                       instead of the coordinator's core.
#
# Objects, the corpus and the inputs that crash are kept in ~/.cache/towline/fuzz.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
out=${XDG_CACHE_HOME:-$HOME/.cache}/towline/fuzz
compiler=${FUZZ_CXX:-clang++-19}
if ! command -v "$compiler" > /dev/null; then
  echo "$compiler is not installed. Install clang-19 and libclang-rt-19-dev, or set FUZZ_CXX." >&2
  exit 1
fi

target=core
if [[ ${1:-} == input ]]; then
  target=input
  out+=/input
  shift
fi

build() (
  cd "$root"
  local sources libraries
  if [[ $target == core ]]; then
    bazel build //proto:messages //server/core/base:records
    sources=(server/core/{.,*}/*.cc common/{pack,status,text}.cc tests/fuzz/{core_fuzzer,input}.cc
      tests/support/packing.cc
      tests/simulation/memory_store.cc)
    libraries=(bazel-bin/server/core/base/librecords.a)
  else
    bazel build //proto:messages //cli/shell //client:codec \
      //common:{base,decoder,endpoint,file,pack,sha256}
    sources=(cli/input/{csv_*,items,records*}.cc
      client/command/{command_line,encoding,file_state,pipes,script}.cc
      tests/cli/input_fuzzer.cc)
    libraries=(bazel-bin/{cli/shell/libshell,client/libcodec}.a
      bazel-bin/common/lib{endpoint,decoder,file,pack,sha256,base}.a -lcrypto)
  fi
  mkdir -p "$out/corpus"
  # Make rebuilds only what has changed.
  make --silent --jobs="${FUZZ_JOBS:-$(nproc)}" --file=- << EOF
FLAGS = -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=undefined
OBJECTS = \$(patsubst %.cc,$out/%.o,${sources[*]})
$out/${target}_fuzzer: \$(OBJECTS) ${libraries[*]} bazel-bin/proto/libmessages.a
	$compiler \$(FLAGS) -o \$@ \$^ \$(shell pkg-config --libs protobuf libglog libxxhash \
		absl_flat_hash_map absl_random_random absl_statusor absl_str_format absl_time)
$out/%.o: %.cc
	mkdir -p \$(@D)
	$compiler \$(FLAGS) -I. -Ibazel-bin -Ibazel-bin/proto -MMD -MP -c -o \$@ \$<
-include \$(OBJECTS:.o=.d)
EOF
)

build
[[ ! -f ${1:-} ]] || exec "$out/${target}_fuzzer" "$@"
# Protobuf logs each string that is not UTF-8. Replaying a finding shows the log.
exec "$out/${target}_fuzzer" -max_total_time=180 -max_len=2048 -len_control=0 -timeout=20 \
  -close_fd_mask=2 -artifact_prefix="$out/" "$@" "$out/corpus"
