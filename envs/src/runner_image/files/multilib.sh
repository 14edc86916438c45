#!/bin/sh
# apt runs this after dpkg. Debian's multilib packages are for its own gcc, so that one compiles the 32-bit code.
set -eu

for name in gcc g++ gfortran; do
    path=/usr/bin/$name
    usual=$(readlink "$path") || continue
    if [ -e "/var/lib/dpkg/info/$name-multilib.list" ] && [ "$usual" != "$name-@GCC@" ]; then
        rm "$path"
        printf '%s\n' '#!/bin/sh' "case \" \$* \" in *' -m32 '* | *' -mx32 '*) exec $path-@GCC@ \"\$@\" ;; esac" \
            "exec /usr/bin/$usual \"\$@\"" >"$path"
        chmod 755 "$path"
    fi
done
