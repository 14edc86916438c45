//! Images of PostgreSQL and Redis from Debian's packages, which start as the official ones do: as root, which hands
//! the data to a user and then becomes that user.

use std::sync::LazyLock;

use serde_json::json;

use super::Project;
use super::images::{Layout, layer};
use super::packages::Site;

/// Packs the programs with all the libraries that they load.
const PACK: &str = r#"
sudo apt-get install -y --no-install-recommends gosu redis-tools postgresql-client
apt-get download postgresql-17; sudo dpkg -x postgresql-17*.deb /; rm *.deb
sudo apt-get install -y --no-install-recommends libnuma1 liburing2 libxml2 libicu76
programs=$(echo /usr/lib/postgresql/17/bin/{initdb,pg_ctl,pg_isready,postgres,psql} /usr/bin/redis-{cli,check-rdb} /usr/sbin/gosu)
libraries=$(ldd $programs 2> /dev/null | grep -o '[[:space:]]/[^ ]*' | sort -u || true)
tar chf layer.tar --owner 0 --group 0 $programs $libraries /usr/share/postgresql/17 /usr/lib/postgresql/17/lib/{dict_snowball,plpgsql}.so /usr/share/zoneinfo/{Etc,UTC}
"#;

const ACCOUNTS: &str =
    "etc/passwd=root:x:0:0::/root:/bin/sh\npostgres:x:999:999::/:/bin/sh\nredis:x:998:998::/:/bin/sh\n";
const GROUPS: &str = "etc/group=root:x:0:\npostgres:x:999:\nredis:x:998:\n";

/// While it sets the database up, a first server answers `pg_isready`, but only on its Unix socket.
const POSTGRES: &str = r#"start-postgres=#!/bin/sh -e
if [ $(id -u) = 0 ]; then
    mkdir -p /var/run/postgresql; chown -R postgres $PGDATA /var/run/postgresql; chmod 700 $PGDATA
    exec gosu postgres $0 "$@"
fi
if [ ! -s $PGDATA/PG_VERSION ]; then
    echo "${POSTGRES_PASSWORD:?}" > $PGDATA/../../run/postgresql/password
    initdb --no-locale --no-sync --pwfile /var/run/postgresql/password
    echo 'host all all all scram-sha-256' >> $PGDATA/pg_hba.conf
    pg_ctl start -o "-c listen_addresses="; sleep 1; psql -c 'create table t (n int)'; pg_ctl stop
fi
exec "$@" -c 'listen_addresses=*' -c fsync=off
"#;
const REDIS: &str = "start-redis=#!/bin/sh -e\nchown redis .\nexec gosu redis \"$@\" --protected-mode no\n";

static PROGRAMS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let site = Site::start();
    site.make(PACK);
    std::fs::read(site.root.join("layer.tar")).unwrap()
});

/// Writes the layouts `postgres` and `redis` beside the project. Each has both clients.
pub fn layouts(project: &Project) -> [(&'static str, Layout); 2] {
    let own = layer(&[
        ACCOUNTS,
        GROUPS,
        POSTGRES,
        REDIS,
        "usr/bin/redis-server->redis-check-rdb",
        "data/",
        "var/lib/data/",
    ]);
    let env = ["PATH=/bin:/usr/bin:/usr/sbin:/usr/lib/postgresql/17/bin", "PGDATA=/var/lib/data"];
    let postgres = json!({"Entrypoint": ["/start-postgres"], "Cmd": ["postgres"], "ExposedPorts": {"5432/tcp": {}}, "Volumes": {"/var/lib/data": {}}, "StopSignal": "SIGINT", "Env": env});
    let redis = json!({"Entrypoint": ["/start-redis"], "Cmd": ["redis-server"], "ExposedPorts": {"6379/tcp": {}}, "Volumes": {"/data": {}}, "WorkingDir": "/data", "Env": env});
    [("postgres", postgres), ("redis", redis)]
        .map(|(name, config)| (name, project.image(name, &[&PROGRAMS, &own], config)))
}

impl Project {
    /// Makes those layouts stand in for the images `postgres` and `redis`.
    pub fn with_databases(self) -> Self {
        let rows = layouts(&self).map(|(name, layout)| format!("{name} = \"{}\"\n", layout.name()));
        self.write("repro.toml", format!("[images]\n{}", rows.concat()));
        self
    }
}
