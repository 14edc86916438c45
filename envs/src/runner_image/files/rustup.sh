#!/bin/bash
# Plays rustup and its proxies, by the name that it is called by. Releases are layers, which the lock pins. The real
# rustup fetches whatever conda-forge lacks, such as nightly builds, as downloads of the step.
set -eu

root=/opt/repro/rust
state=${RUSTUP_HOME:-${HOME:-/home/runner}/.rustup}/repro
host=$HOSTTYPE-unknown-linux-gnu
packaged_targets=" aarch64-unknown-linux-gnu x86_64-unknown-linux-gnu wasm32-unknown-unknown wasm32-unknown-emscripten "
toolchain=
components=()
targets=()

fail() { echo "error: $*" >&2 && exit 1; }

is_release() { [[ $1 =~ ^(stable|[0-9]+\.[0-9]+(\.[0-9]+)?)$ ]]; }

real_rustup() {
    if [[ ! -x $root/real/rustup ]]; then
        mkdir -p "$root/real"
        curl -sSfL -o "$root/real/rustup" "${RUSTUP_UPDATE_ROOT:-@RUSTUP@}/dist/$host/rustup-init" ||
            fail "conda-forge lacks this part of Rust, and the real rustup could not be downloaded"
        chmod +x "$root/real/rustup"
    fi
    RUSTUP_HOME=$root/real "$root/real/rustup" toolchain install --no-self-update --profile minimal "$@" >&2
}

# Prints the strings of a key in rust-toolchain.toml.
strings_of() {
    sed 's/#.*//' "$2" | tr '\r\n' '  ' | grep -oE "\b$1 *= *(\[[^]]*\]|\"[^\"]*\"|'[^']*')" | sed 's/^[^=]*=//' | tr -s "][\"'," ' '
}

# Sets `toolchain` as rustup would choose it here.
choose() {
    toolchain=${toolchain:-${RUSTUP_TOOLCHAIN:-}}
    local folder=$PWD file
    while [[ -z $toolchain ]]; do
        [[ ! -f $state/overrides$folder/.name ]] || toolchain=$(<"$state/overrides$folder/.name")
        for file in "$folder"/rust-toolchain{,.toml}; do
            if [[ -z $toolchain && -f $file ]] && grep -q '\[toolchain\]' "$file"; then
                read -r toolchain < <(strings_of channel "$file") || true
                read -ra components < <(strings_of components "$file") || true
                read -ra targets < <(strings_of targets "$file") || true
            elif [[ -z $toolchain && -f $file ]]; then
                toolchain=$(tr -d '[:space:]' <"$file")
            fi
        done
        [[ -n $folder ]] || break
        folder=${folder%/*}
    done
    [[ -n $toolchain || ! -f $state/default ]] || toolchain=$(<"$state/default")
    toolchain=${toolchain:-stable}
    toolchain=${toolchain%-"$host"}
}

# add_part --component|--target NAME
add_part() {
    local mark=$root/$toolchain/.$2 release
    [[ ! -e $mark ]] || return 0
    if ! is_release "$toolchain"; then
        real_rustup "$toolchain" "$1" "$2"
    elif [[ $2 =~ ^(cargo|clippy|rustc|rustfmt|rust-docs|rust-std|$host)(-preview)?$ ]]; then
        return 0
    elif [[ $2 == rust-src ]]; then
        /run/repro/tool "rust@$toolchain+src"
    elif [[ $packaged_targets == *" $2 "* ]]; then
        /run/repro/tool "rust@$toolchain+std-$2"
    else
        read -r _ release _ < <("$root/$toolchain/bin/rustc" --version)
        real_rustup "$release" "$1" "$2"
        cp -rn "$root/real/toolchains/$release-$host"/{bin,lib} "$root/$toolchain/" || true
    fi
    touch "$mark"
}

# Installs `toolchain`, with `components` and `targets`.
install() {
    toolchain=${toolchain%-"$host"}
    if [[ -x $root/$toolchain/bin/rustc ]]; then
        :
    elif is_release "$toolchain"; then
        /run/repro/tool "rust@$toolchain"
    else
        real_rustup "$toolchain" --component clippy,rustfmt --allow-downgrade
        ln -sfn "real/toolchains/$toolchain-$host" "$root/$toolchain"
    fi
    local name
    for name in "${components[@]}"; do add_part --component "$name"; done
    for name in "${targets[@]}"; do add_part --target "$name"; done
}

remember() { mkdir -p "${1%/*}" && echo "$toolchain" >"$1"; }

installed() { for path in "$root"/*/bin/rustc; do [[ ! -x $path ]] || basename "${path%/bin/rustc}"; done; }

run() {
    install
    export RUSTUP_TOOLCHAIN=$toolchain
    local program=$1
    shift
    [[ ! -x $root/$toolchain/bin/$program ]] || program=$root/$toolchain/bin/$program
    exec "$program" "$@"
}

if [[ ${1:-} == +* ]]; then
    toolchain=${1#+}
    shift
fi

if [[ ${0##*/} != rustup ]]; then
    choose
    # pip asks for the version only to name it to the index, which is not worth a toolchain.
    if [[ $* == --version && ! -x $root/$toolchain/bin/rustc ]] &&
        head -zn3 "/proc/$PPID/cmdline" 2>/dev/null | grep -qzE '(^|/)(pip[0-9.]*|__pip-runner__\.py)$'; then
        exit 1
    fi
    install
    [[ -x $root/$toolchain/bin/${0##*/} ]] || fail "the toolchain $toolchain has no ${0##*/}"
    run "${0##*/}" "$@"
fi

if [[ ${1:-} == run ]]; then
    [[ ${2:-} != --install ]] || shift
    toolchain=$2
    run "${@:3}"
fi

words=()
while (($#)); do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
    -c | --component) read -ra more <<<"${2//,/ }" && components+=("${more[@]}") && shift ;;
    -t | --target) read -ra more <<<"${2//,/ }" && targets+=("${more[@]}") && shift ;;
    --toolchain) toolchain=$2 && shift ;;
    --profile) shift ;;
    -V | --version) words=(version) ;;
    -q | --quiet | -v | --verbose | --force | --allow-downgrade | --no-self-update | --no-update | --installed) ;;
    -*) fail "repro's rustup does not support the option $1" ;;
    *) words+=("$1") ;;
    esac
    shift
done
set -- "${words[@]}"
[[ ${1:-} != toolchain || ${2:-} == list ]] || shift

case "${1:-} ${2:-}" in
"version ") echo "rustup 1.29.0 (repro's sandbox plays its part)" ;;
"install " | "update ") choose && install ;;
install\ * | update\ * | add\ *) for toolchain in "${@:2}"; do install; done ;;
"default " | "show active-toolchain" | "show ")
    choose
    install
    echo "$toolchain-$host (default)"
    ;;
default\ *) toolchain=$2 && install && remember "$state/default" ;;
"override set" | "override add") toolchain=$3 && install && remember "$state/overrides$PWD/.name" ;;
"override unset") rm -f "$state/overrides$PWD/.name" ;;
"component add") choose && components+=("${@:3}") && install ;;
"target add" | "target install") choose && targets+=("${@:3}") && install ;;
"target list")
    choose
    install
    for path in "$root/$toolchain"/lib/rustlib/*/lib; do basename "${path%/lib}"; done
    ;;
"toolchain list") installed | sed "s/\$/-$host/" ;;
which\ *) choose && install && ls "$root/$toolchain/bin/$2" ;;
"show home") echo "${state%/repro}" ;;
set\ * | "self update") ;;
*) fail "repro's rustup does not support \`rustup $*\`" ;;
esac
