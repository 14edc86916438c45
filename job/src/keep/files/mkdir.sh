#!/bin/sh
# Stands for `mkdir` among kept files. A folder that an earlier run made in this way may be made once more in each run.
real=/usr/bin/mkdir
[ -x "$real" ] || real=/bin/mkdir
[ $# -gt 0 ] || exec "$real"
for word; do
    case $word in -*) exec "$real" "$@" ;; esac
done

status=0
for folder; do
    case $folder in /*) path=$folder ;; *) path=$PWD/$folder ;; esac
    if [ -d "$folder" ] && grep -qsxF "$path" @NOTES@/earlier && ! grep -qsxF "$path" @NOTES@/made || "$real" "$folder"; then
        printf '%s\n' "$path" >>@NOTES@/made
    else
        status=1
    fi
done
exit $status
