#!/bin/bash
# Plays Bazelisk: runs the Bazel that the workspace asks for.
set -eu

folder=$PWD
until [[ -z $folder || -f $folder/.bazelversion ]]; do folder=${folder%/*}; done
version=${USE_BAZEL_VERSION:-$(head -n1 "$folder/.bazelversion" 2>/dev/null | tr -d '[:space:]')}
version=${version%.[x*]}
[[ -n $version && $version != latest ]] || version=stable

prefix=/opt/repro/bazel/$version
[[ -x $prefix/bin/bazel ]] || /run/repro/tool "bazel@$version"
ln -sfn /etc/repro/cacerts "$prefix/lib/jvm/lib/security/jssecacerts" 2>/dev/null || true
JAVA_HOME=$prefix/lib/jvm exec "$prefix/bin/bazel" "$@"
