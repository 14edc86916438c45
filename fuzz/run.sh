#!/usr/bin/env bash
# Fuzzes the named targets, or all, one on each core. It needs `cargo install --locked cargo-fuzz` and a C++ compiler.
# Usage: run.sh [SECONDS_FOR_EACH [TARGET...]]
set -euo pipefail
cd "$(dirname "$0")"
seconds=${1:-600}
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || mapfile -t targets < <(ls seeds)

# The parsers have no unsafe code, so they need no sanitizer, and no nightly Rust. Linking with LTO would take minutes.
CARGO_PROFILE_RELEASE_LTO=false cargo fuzz build --sanitizer none --codegen-units 16 \
    --features libfuzzer-sys --target-dir ../target/fuzz
program=../target/fuzz/$(rustc --print host-tuple)/release/parsers
printf '../target/fuzz/corpus/%s\n' "${targets[@]}" | xargs mkdir -p
printf '%s\n' "${targets[@]}" | xargs -P "$(nproc)" -I NAME env REPRO_FUZZ_TARGET=NAME "$program" \
    -max_total_time="$seconds" -timeout=20 -verbosity=0 -print_final_stats=1 \
    -artifact_prefix=../target/fuzz/NAME- ../target/fuzz/corpus/NAME seeds/NAME
