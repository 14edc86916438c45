#!/usr/bin/env bash
# Packs one architecture's program into target/dist: as itself, an archive, a wheel, a conda package and a .deb.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=packaging/tools.sh
. packaging/tools.sh
umask 022

architecture=$1
# `repro ci init` looks for a release's file named `repro`, and GitHub's usual runners are x86-64.
case $architecture in
x86_64) bare=repro debian=amd64 conda=linux-64 ;;
aarch64) bare=repro-aarch64 debian=arm64 conda=linux-aarch64 ;;
esac
program=target/$architecture-unknown-linux-musl/release/repro
repro=("$program")
[ "$architecture" = "$(uname -m)" ] || repro=("qemu-$architecture" "$program")
version=$("${repro[@]}" --version | cut -d' ' -f2)
name=repro-$version-$architecture-linux
dist=$PWD/target/dist
work=$PWD/target/pack
root=$work/$name
SOURCE_DATE_EPOCH=$(git log -1 --format=%ct)
export SOURCE_DATE_EPOCH

# Copies a template from this folder, with its fields filled in.
fill() {
    sed -e "s/@VERSION@/$version/g" -e "s/@ARCHITECTURE@/$architecture/g" -e "s/@DEBIAN_ARCHITECTURE@/$debian/g" \
        "packaging/$1" | install -D -m 644 /dev/stdin "$2"
}

lay_out_files() {
    install -D "$program" "$root/bin/repro"
    "${repro[@]}" man -o "$root/share/man/man1"
    for place in bash:bash-completion/completions/repro zsh:zsh/site-functions/_repro fish:fish/vendor_completions.d/repro.fish; do
        "${repro[@]}" completions "${place%:*}" | install -D -m 644 /dev/stdin "$root/share/${place#*:}"
    done
    mkdir -p "$root/share/doc/repro"
    git -c tar.umask=022 archive HEAD README.md docs examples server/repro.service | tar -x -C "$root/share/doc/repro"
}

pack_archive() {
    tar --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -C "$work" -czf "$dist/$name.tar.gz" "$name"
}

pack_wheel() {
    local stem=$work/wheel/repro_cli-$version
    install -D "$program" "$stem.data/scripts/repro"
    fill wheel/METADATA "$stem.dist-info/METADATA"
    fill wheel/WHEEL "$stem.dist-info/WHEEL"
    wheel pack --dest-dir "$dist" "$work/wheel"
}

pack_conda() {
    REPRO_VERSION=$version REPRO_FILES=$root rattler-build build --quiet --recipe packaging/recipe.yaml \
        --target-platform "$conda" --test skip --no-include-recipe --output-dir "$work/conda"
    install -m 644 "$work/conda/$conda"/*.conda "$dist"
}

pack_deb() {
    local tree=$work/deb
    mkdir -p "$tree"
    cp -a "$root" "$tree/usr"
    mv "$tree/usr/share/zsh/site-functions" "$tree/usr/share/zsh/vendor-completions"
    gzip -9n "$tree"/usr/share/man/man1/*
    install -D -m 644 packaging/deb/apparmor-profile "$tree/usr/share/repro/apparmor-profile"
    fill deb/control "$tree/DEBIAN/control"
    install packaging/deb/postinst packaging/deb/prerm "$tree/DEBIAN"
    # Debian 11's dpkg cannot read zstd, which Ubuntu's would choose.
    dpkg-deb --root-owner-group -Zxz --build "$tree" "$dist"
}

rm -rf "$work"
install -D "$program" "$dist/$bare"
lay_out_files
pack_archive
pack_wheel
pack_conda
pack_deb
rm -rf "$work"
