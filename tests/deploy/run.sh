#!/bin/bash
# Builds the images, and runs these tests or all. Run it from the top of the checkout.
#
#   tests/deploy/run.sh FOLDER_OF_KUBECTL [FILE...]
#
# It needs root for a network, process table and /run of its own. So the tests use fixed ports, reach
# no other machine, see no other containers, and leave nothing behind.
set -euo pipefail

if ((EUID != 0)); then
  exec sudo "$0" "$@"
elif (($$ != 1)); then
  exec unshare --net --pid --mount-proc --kill-child "$0" "$@"
fi

export PATH=$PATH:$1:/usr/sbin:/sbin
shift
(($# > 0)) || set -- tests/deploy/*_test.py

mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
ip link set lo up
# The tests' machines.
for host in 1 2 3; do ip address add "10.200.0.$host/32" dev lo; done

export CONTAINERS_CONF=$PWD/tests/deploy/containers.conf CONTAINERS_STORAGE_CONF=/run/storage.conf
printf '[storage]\ndriver="overlay"\ngraphroot="/run/images"\nrunroot="/run/containers"\n' \
  > "$CONTAINERS_STORAGE_CONF"
export DISABLE_HC_SYSTEMD=true
trap 'podman rm --all --force --time 0 > /dev/null' EXIT

# The user's own image is a shell and its tools, without any libc.
mkdir -p /run/base/{bin,tmp}
chmod 1777 /run/base/tmp
cp /bin/busybox /run/base/bin
chroot /run/base /bin/busybox --install -s /bin
tar -C /run/base -c . | podman import --quiet --change 'ENV PATH=/bin' - localhost/base > /dev/null
ENGINE=podman deploy/image/build.sh "${TOWLINE:-bazel-bin/cli/towline}" towline localhost/base \
  > /dev/null

tools/suites.sh /usr/bin/python3 "$@"
