#!/bin/sh
# stand_in PACKAGE [PROVIDES]: tells dpkg that the package is installed, and what else it stands for.
stand_in() {
    mkdir -p "/tmp/$1/DEBIAN"
    printf '%s\n' "Package: $1" 'Version: 99:0' 'Architecture: all' 'Maintainer: repro' ${2:+"Provides: $2"} \
        'Description: provided by repro' >"/tmp/$1/DEBIAN/control"
    dpkg-deb --build --root-owner-group "/tmp/$1" "/tmp/$1.deb" >/dev/null
    dpkg --install --force-depends "/tmp/$1.deb" >/dev/null
}
