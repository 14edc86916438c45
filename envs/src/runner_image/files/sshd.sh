#!/bin/sh
# Serves the connection to port 22 that is on standard input and output.
set -eu

(
    flock 9
    /run/repro/tool sshd
    id sshd || useradd --system --home-dir /run/sshd --shell /usr/sbin/nologin sshd
    mkdir -p /run/sshd
    ssh-keygen -A
) 9>/run/repro/sshd.lock </dev/null >/dev/null
exec /usr/sbin/sshd -i
