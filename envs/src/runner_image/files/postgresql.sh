#!/bin/sh
# Starts the runner's PostgreSQL. Its cluster is made on the first start.
set -eu

/run/repro/tool postgresql
id postgres >/dev/null 2>&1 || useradd --system --user-group --home-dir /var/lib/postgresql --shell /bin/bash postgres
install -d -o postgres -g postgres /etc/postgresql /run/postgresql /var/lib/postgresql
version=$(ls /usr/lib/postgresql)
[ -d "/etc/postgresql/$version/main" ] || pg_createcluster "$version" main -- --no-sync
exec pg_ctlcluster --skip-systemctl-redirect "$version" main start
