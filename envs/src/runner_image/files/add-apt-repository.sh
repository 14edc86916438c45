#!/bin/bash
# Plays Ubuntu's add-apt-repository on Debian.
set -eu

fail() { echo "add-apt-repository: $*" >&2 && exit 1; }

[[ $UID == 0 ]] || fail "must run as root"
updates=true
removes=false
words=()
for word; do
    case $word in
    -n | --no-update | -yn | -ny) updates=false ;;
    -r | --remove) removes=true ;;
    -y | --yes | -u | --update | -yu | -uy | -P | --ppa | -c | --component | -S | --sourceslist) ;;
    -*) fail "repro's sandbox does not support the option $word" ;;
    *) words+=("$word") ;;
    esac
done

list=/etc/apt/sources.list.d/added.list
source=${words[*]}
case $source in
main | universe | multiverse | restricted) echo "Debian's components are all enabled" ;;
ppa:ubuntu-toolchain-r/test | ppa:ubuntu-toolchain-r/ppa) echo "repro itself offers the compilers of $source" ;;
deb\ * | deb-src\ *)
    if $removes; then
        others=$(grep -svxF -- "$source" "$list" || true)
        echo "$others" >"$list"
    else
        echo "$source" >>"$list"
    fi
    ;;
*) fail "\`$source\` needs Ubuntu, and this cell's base is Debian" ;;
esac
! $updates || apt-get update
