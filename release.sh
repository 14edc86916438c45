#!/usr/bin/env bash
# Builds the static program and its packages in target/dist, for each ARCHITECTURE given, or else for this machine's.
set -euo pipefail
cd "$(dirname "$0")"

fail() {
    echo "error: $1" >&2
    exit 2
}

[ $# -gt 0 ] || set -- "$(uname -m)"
command -v dpkg-deb >/dev/null || fail "the .deb is packed by dpkg-deb, which is not on the PATH"
for architecture; do
    [[ $architecture =~ ^(x86_64|aarch64)$ ]] || fail "repro is built for x86_64 and aarch64, and not for $architecture"
    [ "$architecture" = "$(uname -m)" ] || command -v "qemu-$architecture" >/dev/null ||
        fail "the program writes its own man pages, and so needs qemu-$architecture here: install qemu-user"
done

rm -rf target/dist
for architecture; do
    packaging/build.sh "$architecture"
    packaging/pack.sh "$architecture"
done
cd target/dist
sums=$(sha256sum -- *)
echo "$sums" | tee SHA256SUMS
