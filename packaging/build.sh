#!/usr/bin/env bash
# Builds the static program for one architecture, x86_64 or aarch64, as target/ARCHITECTURE-unknown-linux-musl/release/repro.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=packaging/tools.sh
. packaging/tools.sh

# A static glibc loads the host's name service modules, and crashes in those of another version. musl loads nothing.
# Zig brings musl and a C compiler for each architecture. conda-forge has no Rust standard library for musl, so Cargo
# builds one, which a stable Cargo does only with RUSTC_BOOTSTRAP.
RUSTC_BOOTSTRAP=1 RUSTFLAGS="-C link-self-contained=no --remap-path-prefix=$HOME=/build --remap-path-prefix=$PWD=/source" \
    cargo zigbuild -Z build-std --locked --release --target "$1-unknown-linux-musl" --target-dir target --bin repro
