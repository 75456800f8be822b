#!/bin/bash
# Runs the go command on these examples, with Debian's gRPC and the stubs that protoc generates.
#
#   examples/go/go.sh build -o /tmp/shout/    writes /tmp/shout/client and /tmp/shout/worker
#   examples/go/go.sh vet
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
protos=$here/../../proto
stubs=$(mktemp -d)
trap 'rm -rf "$stubs"' EXIT

mkdir "$stubs/src"
protoc -I "$protos" --go_out="$stubs/src" --go-grpc_out="$stubs/src" "$protos"/towline/v1/*.proto

# With -trimpath, Go's cache serves whichever folder the stubs are in.
GO111MODULE=off GOPATH=$stubs:/usr/share/gocode GOFLAGS=-trimpath \
  go "$@" "./$(realpath --relative-to=. "$here")/..."
