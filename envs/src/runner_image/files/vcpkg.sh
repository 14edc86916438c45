#!/bin/bash
# Stands for vcpkg and its bootstrap script until one is called. The runner's vcpkg is a recent clone with all its
# history, which manifests need for their baselines. No package has that, so it comes as downloads of the step.
set -eu

root=@VCPKG_ROOT@

is_stub() { cmp -s "$root/$1" /usr/lib/repro/vcpkg; }

fail() { echo "error: $*" && exit 1; }

(
    cd "$root"
    exec 9<.
    flock 9
    # Everyone may write here on the runner, also after `sudo vcpkg`.
    umask 0
    # The runner's copy was made before the step set any of these.
    unset GIT_DIR GIT_WORK_TREE VCPKG_DOWNLOADS
    if is_stub bootstrap-vcpkg.sh; then
        # The folder is not empty, and may hold what a cache has restored.
        rm -rf .clone
        git clone --quiet --no-checkout @GITHUB@/Microsoft/vcpkg .clone || fail "the runner's vcpkg could not be cloned"
        rm -rf .git
        mv .clone/.git .
        rmdir .clone
        git reset --quiet --hard
    fi
    if is_stub vcpkg; then
        output=$(./bootstrap-vcpkg.sh -disableMetrics 2>&1) || fail "the runner's vcpkg could not be bootstrapped: $output"
    fi
) </dev/null >&2
exec "$root/${0##*/}" "$@"
