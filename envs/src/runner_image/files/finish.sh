#!/bin/sh
# Functions that arrange a tool's packages as a runner has that tool. links.sh comes before this file, and calls are
# appended to it. They set `prefix` for conda's packages.
# shellcheck disable=SC2154

# A tool's layer leaves dpkg's database alone.
stand_in() { :; }

note_diversions() {
    cp /var/lib/dpkg/diversions /tmp/diversions
}

# dpkg would refuse to move a file aside a second time, if a step installed the same package.
undo_diversions() {
    paste - - - </tmp/diversions >/tmp/earlier
    paste - - - </var/lib/dpkg/diversions | grep -vxFf /tmp/earlier | while read -r path aside _; do
        [ ! -e "$aside" ] || mv -f "$aside" "$path"
    done
}

# expose PATH...: links each path that is still free to the program of that name, with or without its version.
expose() {
    for path; do
        name=${path##*/}
        [ -e "$prefix/bin/$name" ] || name=${name%-*}
        [ -e "$path" ] || [ ! -e "$prefix/bin/$name" ] || ln -s "$prefix/bin/$name" "$path"
    done
}

# plain_gcc VERSION
plain_gcc() {
    conda_gcc "$1" "$prefix" system
    rm -rf ./*-conda-linux-gnu/sysroot/usr/share ./*-conda-linux-gnu/sysroot/usr/lib64/locale
    # What a newer gcc compiles needs its C++ library, also in a process that has loaded the system's first.
    if [ "$1" -gt "$(gcc -dumpversion)" ]; then
        library=$(readlink -f lib/libstdc++.so.6)
        cp "$library" "/usr/lib/$multiarch/"
        ln -sf "${library##*/}" "/usr/lib/$multiarch/libstdc++.so.6"
    fi
}

# Without BuildKit, Compose sends its builds to the Engine API.
plain_docker() {
    plugins=libexec/docker/cli-plugins
    mkdir -p "/usr/$plugins"
    wrapper "../$plugins/docker-compose" env DOCKER_BUILDKIT=0 "$prefix/bin/docker-compose"
    wrapper "../$plugins/docker-buildx" /run/repro/buildx
}

plain_go() {
    printf '%s\n' '' CGO_ENABLED=1 CC=gcc CXX=g++ >>go/go.env
}

# Java prefers jssecacerts to its own list. Outside a sandbox the link leads nowhere, and is passed over.
plain_java() {
    for folder in lib/jvm/lib/security jre/lib/security; do
        [ ! -d "$folder" ] || ln -s /etc/repro/cacerts "$folder/jssecacerts"
    done
}

# The tool runs on the job's Java, and not on the one that its package brings.
without_java() {
    rm -rf lib/jvm
}

# Its package leaves the programs off the path.
plain_kotlin() {
    ln -sf ../libexec/kotlin/bin/kotlinc ../libexec/kotlin/bin/kotlin bin/
}

plain_mysql() {
    printf '%s\n' '[client]' socket=/run/mysqld/mysqld.sock '[mysqld]' socket=/run/mysqld/mysqld.sock \
        datadir=/var/lib/mysql user=mysql >/etc/my.cnf
    rm -rf mysql-test
}

plain_node() {
    echo prefix=/usr/local >>lib/node_modules/npm/npmrc
}

plain_powershell() {
    wrapper ../local/bin/pwsh env "DOTNET_ROOT=$prefix/lib/dotnet" "$prefix/bin/pwsh"
}

# Rust links with the system's compiler.
plain_rust() {
    rm -rf ./*-conda-linux-gnu lib/gcc libexec/gcc share/doc
    find bin -name '*-conda*' -delete
}

# A cluster needs a user of its own, so it is made when the service first starts.
without_cluster() {
    mkdir -p /etc/postgresql-common/createcluster.d
    echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.d/repro.conf
}

# The runner's layer has the unit, and no layer may hold a private key.
plain_postgresql() {
    rm /etc/postgresql-common/createcluster.d/repro.conf
    rm -rf /etc/systemd/system/*/postgresql* /usr/lib/systemd/system/postgresql* /usr/lib/systemd/system-generators/postgresql*
    find /etc/ssl -name 'ssl-cert-snakeoil.*' -delete -o -lname ssl-cert-snakeoil.pem -delete
}

plain_sshd() {
    rm -rf /etc/ssh/ssh_host_* /etc/systemd/system/ssh* /etc/systemd/system/*/ssh* /usr/lib/systemd/system/ssh*
}

# hosted_pypy PREFIX
hosted_pypy() {
    pypy3 -m venv "$1"
    # Bytecode differs from build to build, and PyPy writes it again as it goes.
    find "$1" /usr/lib/pypy3* /usr/lib/python3 /usr/share -name '*.pypy*.pyc' -delete
}
