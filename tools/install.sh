#!/bin/bash
# Installs a built program, its completion and the .proto files. Run it from the top of the checkout.
#
#   tools/install.sh PATH_OF_TOWLINE PREFIX
set -euo pipefail

towline=$1
prefix=${2/#\~\//$HOME/}

if ! mkdir -p "$prefix/bin" || [[ ! -w $prefix/bin ]]; then
  echo "Cannot write to $prefix. Choose another folder: make install PREFIX=~/.local" >&2
  exit 1
fi
install -m 755 "$towline" "$prefix/bin/towline"
# The symbol table stays, because stack traces take their names from it.
strip --strip-debug "$prefix/bin/towline"
install -D -m 644 -t "$prefix/include/towline/v1" proto/towline/v1/*.proto
"$towline" completion bash |
  install -D -m 644 /dev/stdin "$prefix/share/bash-completion/completions/towline"
"$towline" completion zsh | install -D -m 644 /dev/stdin "$prefix/share/zsh/site-functions/_towline"
echo "Installed $prefix/bin/towline, $prefix/include/towline/v1 and completion for bash and zsh"
