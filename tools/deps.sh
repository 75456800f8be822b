#!/bin/bash
# Installs what is missing.
#
#   tools/deps.sh         Debian's packages for building and testing
#   tools/deps.sh lint    those and the linters; prints the folder of the ones from conda-forge
set -euo pipefail

build_packages=(
  bazel-bootstrap binutils g++ pkgconf python3 protobuf-compiler protobuf-compiler-grpc
  libabsl-dev libc-ares-dev libcli11-dev libgflags-dev libgmock-dev libgoogle-glog-dev
  libgrpc++-dev libgrpc-dev libgtest-dev libjemalloc-dev liblzma-dev libprotobuf-dev libre2-dev
  libsqlite3-dev libssl-dev libunwind-dev libxxhash-dev nlohmann-json3-dev zlib1g-dev
)
lint_packages=(clang-format-19 clang-tidy-19 git shellcheck)
conda_packages=(buf=1.66 buildifier=8.5 grpcurl=1.9 mypy=2.3 ruff=0.16)

is_debian() {
  [[ -f /etc/debian_version ]] && command -v apt-get > /dev/null
}

install_debian() {
  local package missing=() as_root=()
  if ! is_debian; then
    echo "This is not Debian, so nothing is installed for you. The build needs the equivalents" \
      "of these packages, with their static libraries: $*"
    return
  fi
  for package; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo > /dev/null; then
      echo "Packages are missing, and there is no sudo. As root: apt-get install ${missing[*]}"
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}"
  # One unreachable source need not stop the installation, which fails by itself if it must.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

install_conda() {
  local prefix=$1 stamp=$1/towline-packages
  [[ $(cat "$stamp" 2> /dev/null) != "${conda_packages[*]}" ]] || return 0
  if ! command -v micromamba > /dev/null; then
    echo "micromamba is not installed. It is needed to get ${conda_packages[*]} from conda-forge."
    return 1
  fi
  echo "Installing ${conda_packages[*]} in $prefix"
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "${conda_packages[@]}"
  echo "${conda_packages[*]}" > "$stamp"
}

case ${1:-} in
  "") install_debian "${build_packages[@]}" >&2 ;;
  lint)
    prefix=${XDG_CACHE_HOME:-$HOME/.cache}/towline/tools
    install_debian "${build_packages[@]}" "${lint_packages[@]}" >&2
    install_conda "$prefix" >&2
    echo "$prefix/bin"
    ;;
  *)
    echo "usage: $0 [lint]" >&2
    exit 2
    ;;
esac
