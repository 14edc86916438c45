#!/bin/sh
# Runs one package's link script as conda does: with bash, in the activated environment.
export CONDA_PREFIX="$PREFIX" PATH="$PREFIX/bin:$PATH"
cd "$PREFIX" || exit
# shellcheck disable=SC2016
bash -c 'for hook in "$PREFIX"/etc/conda/activate.d/*.sh; do [ ! -f "$hook" ] || . "$hook"; done; . "$0"' "$1" || exit
rm -f "$PREFIX/.messages.txt"
