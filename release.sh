#!/usr/bin/env bash
# Builds target/repro-VERSION-ARCHITECTURE-linux.tar.gz, with a static program, man pages, completions and the manual.
set -euo pipefail
cd "$(dirname "$0")"

# With a target named, the flags do not reach build scripts and macros, which cannot be static.
target=$(rustc --print host-tuple)
RUSTFLAGS="-C target-feature=+crt-static --remap-path-prefix=$HOME=/build" \
    cargo build --locked --release --target "$target" --target-dir target --bin repro
repro=target/$target/release/repro

name=repro-$("$repro" --version | cut -d' ' -f2)-${target%%-*}-linux
root=target/$name
rm -rf "$root"
install -D "$repro" "$root/bin/repro"
"$repro" man -o "$root/share/man/man1"
for place in bash:bash-completion/completions/repro zsh:zsh/site-functions/_repro fish:fish/vendor_completions.d/repro.fish; do
    "$repro" completions "${place%:*}" | install -D -m 644 /dev/stdin "$root/share/${place#*:}"
done
mkdir -p "$root/share/doc/repro"
git archive HEAD README.md docs examples server/repro.service | tar -x -C "$root/share/doc/repro"

tar --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$(git log -1 --format=%ct)" -C target -czf "$root.tar.gz" "$name"
rm -r "$root"
sha256sum "$root.tar.gz"
