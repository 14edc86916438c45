#!/bin/sh
# Runs as root in a new base, in the folder that holds its packages.
set -eu

case $1 in
essential)
    # Nothing manages services in a sandbox, so packages may not start any.
    printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
    chmod 755 /usr/sbin/policy-rc.d
    # Other packages' scripts need root's entry in /etc/passwd, and awk.
    dpkg --install --force-depends essential/base-passwd.deb essential/mawk.deb
    dpkg --install --force-depends essential/*.deb
    ;;
rest)
    # dpkg uses one core, so the locale is compiled meanwhile.
    if [ -e rest/locales.deb ]; then
        dpkg-deb --extract rest/locales.deb locales
        I18NPATH=locales/usr/share/i18n localedef --no-archive -i en_US -f UTF-8 ./en_US.utf8 &
        compiling=$!
    fi
    # apt computes four hashes of each package that its cache lacks.
    ln -s "$PWD"/cached/*.deb /var/cache/apt/archives
    apt-get install --no-install-recommends ./rest/*.deb
    rm -f /var/cache/apt/archives/*.deb
    # Before 3.11, Python writes a set's items in the order of their hashes, and its package ignores our seed.
    for library in /usr/lib/python3.[0-9] /usr/lib/python3.10; do
        [ ! -d "$library" ] || python3 -S -W ignore -m compileall -qqf "$library" || true
    done
    if [ -e rest/locales.deb ]; then
        wait "$compiling"
        cp -R en_US.utf8 /usr/lib/locale
    fi
    groupadd --gid "$RUNNER_ID" runner
    useradd --uid "$RUNNER_ID" --gid runner --shell /bin/bash --no-log-init --no-create-home runner
    mkdir -p /home/runner /opt/hostedtoolcache
    # The diversion keeps our sudo in place when a step installs Debian's, which cannot work here.
    dpkg-divert --local --no-rename --add /usr/bin/sudo
    ln -s "$SUDO" /usr/bin/sudo
    ;;
esac
