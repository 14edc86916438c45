#!/bin/sh
# Starts the runner's MySQL, whose user `root` has the password `root`. Its data is made on the first start.
set -eu

/run/repro/tool mysql
id mysql >/dev/null 2>&1 || useradd --system --user-group --home-dir /nonexistent mysql
install -d -o mysql -g mysql /run/mysqld /var/lib/mysql
if [ ! -d /var/lib/mysql/mysql ]; then
    echo "ALTER USER root@localhost IDENTIFIED BY 'root';" >/run/mysqld/first.sql
    mysqld --initialize-insecure --init-file=/run/mysqld/first.sql
fi
exec mysqld --daemonize --pid-file=/run/mysqld/mysqld.pid
