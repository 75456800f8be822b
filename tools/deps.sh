#!/bin/bash
# Installs what is missing.
#
#   tools/deps.sh           Debian's packages for building
#   tools/deps.sh test      those, and what the tests run against
#   tools/deps.sh lint      those and the linters; prints the folder of the ones from conda-forge
#   tools/deps.sh interop   those, and what the examples in Go and Node.js need
#   tools/deps.sh dist      those, and what builds and installs the packages
#   tools/deps.sh image     those, and what lays out the container image
#   tools/deps.sh deploy    those, and what deploy/ is tested with; prints the folder of `kubectl`
#   tools/deps.sh web       those, Chromium and promtool; prints the folder of `promtool`
#   tools/deps.sh proxies   those of `test`, nginx and PgBouncer; prints the folder of these two
#   tools/deps.sh s3        those of `test`, and SeaweedFS; prints the folder of `weed`
#   tools/deps.sh bench     those, and the peers to compare with; prints the folder of their `python`
#   tools/deps.sh python    conda-forge's Python, grpcio and protobuf; prints the folder of `python`
#   tools/deps.sh arrow     conda-forge's Python with pyarrow; prints the folder of `python`
#   tools/deps.sh current   those of `test`, and conda-forge's C++ libraries; prints their prefix
#   tools/deps.sh list      installs nothing, and prints Debian's packages for building
set -euo pipefail

build_packages=(
  bazel-bootstrap binutils g++ pkgconf python3 protobuf-compiler protobuf-compiler-grpc
  libabsl-dev libc-ares-dev libcli11-dev libgflags-dev libgmock-dev libgoogle-glog-dev
  libgrpc++-dev libgrpc-dev libgtest-dev libjemalloc-dev liblzma-dev libpq-dev libprotobuf-dev
  libre2-dev libsqlite3-dev libssl-dev libunwind-dev libxxhash-dev nlohmann-json3-dev zlib1g-dev
  libcurl4-openssl-dev libevent-dev python3-cloudpickle python3-grpcio python3-protobuf
)
test_packages=(
  openssl parallel postgresql python3-dask python3-ipykernel python3-joblib python3-numpy
  python3-pandas python3-sklearn zsh
)
lint_packages=(clang-format-19 clang-tidy-22 git shellcheck)
# gRPC would otherwise bring version 1.3 of golang-protobuf, which panics on protoc-gen-go's stubs.
go_packages=(
  golang-github-golang-protobuf-1-5-dev golang-go golang-google-grpc-dev golang-google-protobuf-dev
  protoc-gen-go protoc-gen-go-grpc
)
dist_packages=(cmake dpkg-dev git python3-hatchling python3-pip python3-venv)
image_packages=(patchelf)
deploy_packages=(
  aardvark-dns busybox-static curl iproute2 iptables netavark podman runc socat systemd
)
conda_deploy_packages=(docker-compose=5.5 etcd=3.4 kubernetes-client=1.34 kubernetes-server=1.34)
conda_packages=(biome=2.4 buf=1.66 buildifier=8.5 grpcurl=1.9 mypy=2.3 ruff=0.16 types-protobuf=7.34)
conda_python_packages=(
  python=3.11 cloudpickle=3.1 dask-core grpcio=1.83 joblib numpy pandas protobuf=7.35 pip scikit-learn
)
# pyarrow is built against an older gRPC, so it cannot be among those.
conda_arrow_packages=(python=3.11 cloudpickle=3.1 grpcio numpy pandas protobuf pyarrow-core)
# Every library of `build_packages`, at a current version. gRPC brings Abseil and OpenSSL.
conda_current_packages=(
  cli11 glog=0.7 gmock gtest jemalloc libcurl libevent libgrpc=1.83 libpq libprotobuf=7.35
  libsqlite nlohmann_json pkgconf xxhash zlib
)
web_packages=(chromium)
s3_packages=(curl iproute2)
conda_s3_packages=(seaweedfs=4.18)
bench_packages=(parallel postgresql)
# With Towline's own dependencies, so that all are measured on one interpreter.
conda_peer_packages=(
  python=3.12 celery=5.6 cloudpickle distributed=2026.8 grpcio joblib numpy pandas protobuf
  ray-core=2.54 redis-py redis-server scikit-learn
)

cache=${XDG_CACHE_HOME:-$HOME/.cache}/towline
unpacked=$cache/unpacked

is_debian() {
  [[ -f /etc/debian_version ]] && command -v apt-get > /dev/null
}

install_debian() (
  local package missing=() as_root=()
  local no_cluster=/etc/postgresql-common/createcluster.d/towline.conf
  if ! is_debian; then
    echo "This is not Debian, so nothing is installed for you. The build needs the equivalents" \
      "of these packages, with their static libraries unless TOWLINE_DEPS_PREFIX is set: $*"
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
  # The tests start servers of their own. Debian would start one too, now and at every boot.
  if [[ " ${missing[*]} " == *" postgresql "* ]]; then
    trap '"${as_root[@]}" rm -f "$no_cluster"' EXIT
    "${as_root[@]}" mkdir -p "${no_cluster%/*}"
    echo 'create_main_cluster = false' | "${as_root[@]}" tee "$no_cluster" > /dev/null
  fi
  # One unreachable source need not stop the installation, which fails by itself if it must.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}"
)

# install_conda PREFIX PACKAGE...
install_conda() {
  local prefix=$1 stamp=$1/towline-packages output
  shift
  [[ $(cat "$stamp" 2> /dev/null) != "$*" ]] || return 0
  if ! command -v micromamba > /dev/null; then
    echo "micromamba is not installed. It is needed to get $* from conda-forge."
    return 1
  fi
  echo "Installing $* in $prefix"
  rm -rf "$prefix"
  # Its --quiet would hide errors too.
  if ! output=$(micromamba create --yes --prefix "$prefix" --channel conda-forge "$@" 2>&1); then
    echo "$output"
    return 1
  fi
  echo "$*" > "$stamp"
}

install_node() (
  command -v npm > /dev/null || install_debian nodejs npm
  cd "$(dirname "$0")/../examples/node"
  [[ node_modules/.package-lock.json -nt package-lock.json ]] || npm ci --ignore-scripts
)

# unpack_debian PACKAGE PROGRAM: puts PROGRAM into $unpacked. Installing the package would start a
# service.
unpack_debian() (
  local package=$1 program=$2 scratch
  [[ ! -x $unpacked/$program ]] || return 0
  mkdir -p "$unpacked"
  if command -v "$program" > /dev/null; then
    ln -sf "$(command -v "$program")" "$unpacked/"
    return
  fi
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
  apt-get download -qq "$package"
  dpkg-deb --extract "$package"_*.deb .
  mv usr/*bin/"$program" "$unpacked/"
)

case ${1:-} in
  "") install_debian "${build_packages[@]}" >&2 ;;
  test) install_debian "${build_packages[@]}" "${test_packages[@]}" >&2 ;;
  lint)
    install_debian "${build_packages[@]}" "${lint_packages[@]}" "${go_packages[@]}" >&2
    install_conda "$cache/tools" "${conda_packages[@]}" >&2
    echo "$cache/tools/bin"
    ;;
  interop)
    install_debian "${build_packages[@]}" "${go_packages[@]}" >&2
    install_node >&2
    ;;
  dist) install_debian "${build_packages[@]}" "${dist_packages[@]}" >&2 ;;
  image) install_debian "${build_packages[@]}" "${image_packages[@]}" >&2 ;;
  deploy)
    install_debian "${build_packages[@]}" "${test_packages[@]}" "${image_packages[@]}" \
      "${deploy_packages[@]}" >&2
    install_conda "$cache/deploy" "${conda_deploy_packages[@]}" >&2
    echo "$cache/deploy/bin"
    ;;
  web)
    install_debian "${build_packages[@]}" "${web_packages[@]}" >&2
    unpack_debian prometheus promtool >&2
    echo "$unpacked"
    ;;
  proxies)
    install_debian "${build_packages[@]}" "${test_packages[@]}" >&2
    unpack_debian nginx nginx >&2
    unpack_debian pgbouncer pgbouncer >&2
    echo "$unpacked"
    ;;
  s3)
    install_debian "${build_packages[@]}" "${test_packages[@]}" "${s3_packages[@]}" >&2
    install_conda "$cache/s3" "${conda_s3_packages[@]}" >&2
    echo "$cache/s3/bin"
    ;;
  bench)
    install_debian "${build_packages[@]}" "${bench_packages[@]}" >&2
    install_conda "$cache/peers" "${conda_peer_packages[@]}" >&2
    echo "$cache/peers/bin"
    ;;
  python)
    install_conda "$cache/python" "${conda_python_packages[@]}" >&2
    echo "$cache/python/bin"
    ;;
  arrow)
    install_conda "$cache/arrow" "${conda_arrow_packages[@]}" >&2
    echo "$cache/arrow/bin"
    ;;
  current)
    install_debian "${build_packages[@]}" "${test_packages[@]}" >&2
    install_conda "$cache/current" "${conda_current_packages[@]}" >&2
    echo "$cache/current"
    ;;
  list) printf '%s\n' "${build_packages[@]}" ;;
  *)
    echo "usage: $0" \
      "[test|lint|interop|dist|image|deploy|web|proxies|s3|bench|python|arrow|current|list]" >&2
    exit 2
    ;;
esac
