#!/bin/sh
# Ubuntu's locale-gen takes the names of locales, and Debian's takes none.
set -eu

[ -f /usr/share/i18n/SUPPORTED ] || /run/repro/tool locales
names=
for word; do
    case $word in -*) ;; *) names="$names $word" ;; esac
done
[ -n "$names" ] || exec /usr/sbin/locale-gen "$@"
for name in $names; do
    # A language alone stands for all its UTF-8 locales.
    found=$(awk -v name="$(echo "$name" | sed 's/\.utf-\?8/.UTF-8/I')" \
        '$1 == name || $2 == "UTF-8" && index($1, name "_") == 1' /usr/share/i18n/SUPPORTED)
    [ -n "$found" ] || { echo "Error: '$name' is not a supported language or locale" >&2 && exit 1; }
    echo "$found" | tee -a /etc/locale.gen | while read -r locale charset; do
        localedef -i "$(echo "$locale" | sed 's/\.[^@]*//')" -f "$charset" "$locale"
        echo "  $locale... done"
    done
done
