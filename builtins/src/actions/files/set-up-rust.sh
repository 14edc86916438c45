#!/bin/bash
# The arguments are the toolchains, the components, the targets, how to choose the last toolchain, and a folder.
# With no toolchain, the project's own file names it.
set -eu
cd "$5"

read -ra names <<<"${1//,/ }"
last=${names[*]: -1}
rustup toolchain install "${names[@]}" --component "${2//$'\n'/ }" --target "${3//$'\n'/ }"
case ${last:+$4} in
default) rustup default "$last" ;;
override) rustup override set "$last" ;;
esac

described=$(rustc ${last:+"+$last"} --version --verbose)
echo "$described"
field() { sed -n "s/^$1: //p" <<<"$described"; }
key=$(field commit-date | tr -d -)$(field commit-hash)
cargo=$(cargo ${last:+"+$last"} --version)
printf '%s\n' "name=$last" "cachekey=${key::12}" "rustc_hash=$(field commit-hash | head -c9)" \
    {rustc,rustc-version}="${described%%$'\n'*}" {cargo,cargo-version}="$cargo" \
    {rustup,rustup-version}="$(rustup --version)" >>"$GITHUB_OUTPUT"
