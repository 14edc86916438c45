#!/bin/bash -p
# Usage: compile COMPILER ARGUMENT...
# Runs a compiler through ccache where a hit is sure to be right, and else directly. With `-p`, bash leaves the caller's
# variables as they are.

is_cacheable() {
    # The workflow has settings of its own, or a ccache is calling. Bazel's sandbox makes the cache read-only.
    [[ ${!CCACHE_*} || ! -w @OBJECTS@ ]] && return 1
    local word compiles=1
    for word in "${@:2}"; do
        case $word in
        -c | -dc) compiles=0 ;;
        # An assembler includes files without a trace, and nvcc's own files have other names each time.
        *.[sS] | *.sx | *assembler* | *tmpxft_*) return 1 ;;
        # ccache asks gcc and clang what this means, but not nvcc.
        *native) [[ $1 == */nvcc ]] && return 1 ;;
        esac
    done
    return $compiles
}

is_cacheable "$@" || exec "$@"

# A stub must have become its compiler before ccache looks at that.
read -rn 64 first_line <"$1"
[[ $first_line == '#!@STUB@ '* ]] && "$1" --version &>/dev/null

# A compiler's file may be a script, and has only the driver. The rest comes from layers and from dpkg.
parts=$1:@TOOLS@/layers
[[ -r /var/lib/dpkg/status ]] && parts+=:/var/lib/dpkg/status
hash as 2>/dev/null && parts+=:${BASH_CMDS[as]}
CCACHE_CONFIGPATH=@TOOLS@/ccache.conf CCACHE_EXTRAFILES=$parts exec @CCACHE@ "$@"
