#!/bin/bash
# Installs the C++ library that //tools/package:towline has built: its archive, its headers, and what
# pkg-config and CMake look for. The prefix can be moved afterwards. Run it from the top of the
# checkout.
#
#   tools/package/install_library.sh PATH_OF_TOWLINE PREFIX
set -euo pipefail

version=$("$1" --version | cut -d ' ' -f 2)
prefix=${2/#\~\//$HOME/}
built=bazel-bin/tools/package

# Asked once and written out, since pkg-config takes seconds to walk through Abseil's packages.
flags=$(xargs tools/build/library_flags.sh shared < $built/towline.packages)
cflags=$(sed -n '/^-[DI]/p' <<< "$flags" | xargs)
libraries="$(sed '/^-[DI]/d' <<< "$flags" | xargs) -ldl -pthread"
mapfile -t system_headers < <(sed -n 's/^-I/-isystem/p; /^-D/p' <<< "$flags")

write() { install -D -m 644 /dev/stdin "$prefix/$1"; }

# fill FOLDER NAME
fill() {
  sed "s|@VERSION@|$version|; s|@CFLAGS@|$cflags|; s|@LIBRARIES@|$libraries|" \
    "tools/package/$2.in" | write "$1/$2"
}

# The public headers, and those of ours that they include.
headers=$(sed 's/.*/#include "&"/' $built/towline.headers |
  g++ -std=c++20 -I. -Ibazel-bin/proto "${system_headers[@]}" -MM -MT '' -x c++ - |
  grep -o '[^ ]*\.h\b')

# All go below include/towline, and name each other from there, so that a program's own
# "common/status.h" is not mistaken for ours.
for header in $headers; do
  sed -E 's,^#include "(client|common|server|worker)/,#include "towline/\1/,' "$header" |
    write "include/towline/${header##*/towline/}"
done
write lib/libtowline.a < $built/libtowline.a
fill lib/pkgconfig towline.pc
fill lib/cmake/towline towline-config.cmake
fill lib/cmake/towline towline-config-version.cmake
echo "Installed $prefix/lib/libtowline.a, its headers, and files for pkg-config and CMake"
