#!/bin/sh
# Stands last on a shell's PATH for a program that the cell lacks. It installs the program, and then runs it.
program=/usr/bin/${0##*/}
if [ ! -x "$program" ]; then
    echo "Installing @PACKAGE@ into this sandbox" >&2
    [ "$(id -u)" = 0 ] && as_root= || as_root=sudo
    install() { $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends @PACKAGE@; }
    # Standard input and output may be an editor's line to its language server.
    { install 2>/dev/null || { $as_root apt-get update -qq && install; }; } </dev/null >/dev/null || exit 127
fi
exec "$program" "$@"
