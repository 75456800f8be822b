#!/bin/bash
# Writes a tarball and a Debian package of a built program. Run it from the top of the checkout.
#
#   tools/package/dist.sh PATH_OF_TOWLINE FOLDER
set -euo pipefail
umask 022

towline=$1
out=$2
version=$("$towline" --version | cut -d ' ' -f 2)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$out"

# No file is dated later, so that the same program gives the same packages.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2> /dev/null || date +%s)}
export SOURCE_DATE_EPOCH

name=towline-$version-linux-$(uname -m)
prefix=$scratch/$name
tools/install.sh "$towline" "$prefix" > /dev/null
units=(deploy/systemd/*.service)
install -D -m 644 -t "$prefix/lib/systemd/system" "${units[@]}"
install -D -m 644 -t "$prefix/share/doc/towline" LICENSE README.md
tools/package/notices.sh > "$prefix/share/doc/towline/THIRD_PARTY_NOTICES"
tar --create --gzip --file "$out/$name.tar.gz" --directory "$scratch" --sort=name \
  --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" "$name"

# The same files, where Debian looks for them.
root=$scratch/debian/towline
mkdir -p "$root/DEBIAN"
mv "$prefix" "$root/usr"
mv "$root"/usr/share/zsh/{site-functions,vendor-completions}
mv "$root"/usr/share/doc/towline/{LICENSE,copyright}
for script in postinst prerm postrm; do
  sed "s/@UNITS@/${units[*]##*/}/" tools/package/debian/units.sh |
    install /dev/stdin "$root/DEBIAN/$script"
done

architecture=$(dpkg --print-architecture)
touch "$scratch/debian/control" # dpkg-shlibdeps insists on one.
depends=$(cd "$scratch" && dpkg-shlibdeps -O "$root/usr/bin/towline")
sed "s/@VERSION@/$version/; s/@ARCHITECTURE@/$architecture/; s/@DEPENDS@/${depends#*=}/
  s/@SIZE@/$(du --summarize --apparent-size -k "$root" | cut -f 1)/" \
  tools/package/debian/control.in > "$root/DEBIAN/control"
(cd "$root" && find . -name DEBIAN -prune -o -type f -printf '%P\n' | LC_ALL=C sort | xargs md5sum) \
  > "$root/DEBIAN/md5sums"
dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$out" > /dev/null
echo "Wrote $out/$name.tar.gz and $out/towline_${version}_$architecture.deb"
