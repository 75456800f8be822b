#!/bin/bash
# Generates the package towline.v1: messages, their type stubs, and gRPC stubs.
#
#   python/stubs.sh           into this checkout's python/towline/v1, which git ignores
#   python/stubs.sh FOLDER    into FOLDER/towline/v1
set -euo pipefail

root=$(dirname "$0")/..
out=$(realpath --canonicalize-missing "${1:-$root/python}")

if ! plugin=$(command -v grpc_python_plugin); then
  echo "grpc_python_plugin is not installed. Debian has it in protobuf-compiler-grpc." >&2
  exit 1
fi
mkdir -p "$out/towline/v1"
cd "$root/proto"
mapfile -t services < <(grep -l '^service ' towline/v1/*.proto)
protoc -I. --python_out="$out" --pyi_out="$out" towline/v1/*.proto
protoc -I. --grpc_out="$out" --plugin=protoc-gen-grpc="$plugin" "${services[@]}"
echo '"""Generated from proto/towline/v1."""' > "$out/towline/v1/__init__.py"
