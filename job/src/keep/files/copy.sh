#!/bin/sh
# Stands for `cp` and `mv` among kept files. If the same command made its target folder in an earlier run, that folder goes
# first. The command would otherwise put the new one inside it.
real=/usr/bin/${0##*/}
[ -x "$real" ] || real=/bin/${0##*/}
target=
for target; do :; done
call="$PWD ${0##*/} $*"

if [ -d "$target" ] && grep -qsxF "$call" @NOTES@/earlier && ! grep -qsxF "$call" @NOTES@/made; then
    rm -rf -- "$target"
fi
if [ -e "$target" ]; then
    exec "$real" "$@"
fi
"$real" "$@" || exit
if [ -d "$target" ]; then
    printf '%s\n' "$call" >>@NOTES@/made
fi
