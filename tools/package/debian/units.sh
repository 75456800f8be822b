#!/bin/sh
# The package's postinst, prerm and postrm. It enables and starts nothing, and an upgrade restarts
# nothing: the operator chooses when a coordinator pauses and a worker drains.
set -eu

[ -z "${DPKG_ROOT:-}" ] && command -v systemctl > /dev/null || exit 0

case "$DPKG_MAINTSCRIPT_NAME $1" in
  "prerm remove")
    [ ! -d /run/systemd/system ] || systemctl stop @UNITS@ || true
    systemctl --no-reload disable @UNITS@ || true
    ;;
  "postinst configure" | "postrm remove")
    [ ! -d /run/systemd/system ] || systemctl daemon-reload || true
    ;;
esac
