-- Times are milliseconds since 1970. Digests are their 32 bytes.

-- What can be built or fetched again: layers, packages and indexes. A name starts with its kind.
CREATE TABLE IF NOT EXISTS names (
    name TEXT PRIMARY KEY, digest BLOB NOT NULL, is_tree INTEGER NOT NULL, named INTEGER NOT NULL,
    used INTEGER NOT NULL
) WITHOUT ROWID;

-- The room that a layer's checkout takes beyond its objects.
CREATE TABLE IF NOT EXISTS checkouts (tree BLOB PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID;

-- `size` is the store's size at the last collection, plus what was added since. `runs PROJECT` counts builds.
CREATE TABLE IF NOT EXISTS counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS runs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, project TEXT NOT NULL,
    lease TEXT NOT NULL, record TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS runs_by_project ON runs (project, number);

-- `paths` and `origin` are JSON.
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, project TEXT NOT NULL, key TEXT NOT NULL, scope TEXT NOT NULL,
    paths TEXT NOT NULL, tree BLOB NOT NULL, files INTEGER NOT NULL, bytes INTEGER NOT NULL,
    created INTEGER NOT NULL, used INTEGER NOT NULL, origin TEXT NOT NULL, is_private INTEGER NOT NULL,
    UNIQUE (project, key, scope, paths)
);

-- Entries that are gone, and why. Misses are explained from it.
CREATE TABLE IF NOT EXISTS losses (
    project TEXT NOT NULL, key TEXT NOT NULL, cause TEXT NOT NULL, at INTEGER NOT NULL, PRIMARY KEY (project, key)
) WITHOUT ROWID;

-- The latest lookup of each key. `report` is JSON.
CREATE TABLE IF NOT EXISTS lookups (
    project TEXT NOT NULL, key TEXT NOT NULL, at INTEGER NOT NULL, report TEXT NOT NULL, UNIQUE (project, key)
);

CREATE TABLE IF NOT EXISTS artifacts (
    id INTEGER PRIMARY KEY AUTOINCREMENT, project TEXT NOT NULL, build TEXT NOT NULL, name TEXT NOT NULL,
    run TEXT NOT NULL, tree BLOB NOT NULL, files INTEGER NOT NULL, bytes INTEGER NOT NULL,
    created INTEGER NOT NULL, expires INTEGER NOT NULL,
    UNIQUE (build, name)
);

-- Where each chunk lies: at `start` in a block of `block_size` bytes, which takes `length` bytes at `offset` in its pack.
CREATE TABLE IF NOT EXISTS chunks (
    digest BLOB PRIMARY KEY, size INTEGER NOT NULL, start INTEGER NOT NULL, pack INTEGER NOT NULL,
    offset INTEGER NOT NULL, length INTEGER NOT NULL, block_size INTEGER NOT NULL
) WITHOUT ROWID;

-- The chunks of each large object in packs, as a list of digests and sizes in postcard's format.
CREATE TABLE IF NOT EXISTS layouts (digest BLOB PRIMARY KEY, chunks BLOB NOT NULL);
