#!/bin/bash
# Prints the flags that compile and link with pkg-config's packages, one to a line. The packages
# below $TOWLINE_DEPS_PREFIX come before the system's.
#
#   tools/build/library_flags.sh static|shared PACKAGE...
set -euo pipefail

linkage=$1
shift
prefix=${TOWLINE_DEPS_PREFIX:-}
command=(pkg-config)
if [[ -n $prefix && $prefix != /usr ]]; then
  export PKG_CONFIG_PATH=$prefix/lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
  # Version 1 takes a quarter of a minute to walk through a current Abseil's packages.
  [[ ! -x $prefix/bin/pkgconf ]] || command=("$prefix/bin/pkgconf" --keep-system-{cflags,libs})
fi
[[ $linkage == shared ]] || command+=(--static)

flags=()
packages=()
for package; do
  # glog 0.7 needs a macro, and often has no package. Debian's package forgets one archive.
  case $package,$linkage in
    libglog,shared) flags+=(-DGLOG_USE_GLOG_EXPORT -lglog) ;;
    libglog,static) flags+=(-DGLOG_USE_GLOG_EXPORT) packages+=(libglog liblzma) ;;
    *) packages+=("$package") ;;
  esac
done

{
  ((${#packages[@]} == 0)) || "${command[@]}" --cflags --libs "${packages[@]}"
  echo "${flags[@]}"
} | xargs printf '%s\n' | awk -v linkage="$linkage" '
  !/^-[DILl]/ || seen[$0]++ { next }
  { print }
  /^-L/ && linkage == "shared" { print "-Wl,-rpath," substr($0, 3) }'
