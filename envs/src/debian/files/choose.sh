#!/bin/sh
# Prints what apt would download for the arguments. It prefers the versions in ./Packages, which are pinned.
set -eu

# An image may have sources of its own, whose lists are not at hand.
rm -f /etc/apt/sources.list.d/*
echo "deb [trusted=yes] copy:/pins ./" >/etc/apt/sources.list.d/pins.list
cp Packages /var/lib/apt/lists/_pins_._Packages
printf 'Package: *\nPin: origin ""\nPin-Priority: 990\n' >/etc/apt/preferences.d/pins
apt-get install --quiet=2 --print-uris --no-install-recommends --allow-downgrades \
    -o Acquire::ForceHash=SHA256 -o APT::Cmd::Pattern-Only=true -o Dir::Cache::pkgcache= -- "$@" ||
    # Only a louder apt says which packages conflict.
    apt-get install --simulate --no-install-recommends -o APT::Cmd::Pattern-Only=true -- "$@" |
    { grep -E '^ |unmet' || true; exit 1; }
