//! The SQLite index, and the names in it.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use repro_model::Digest;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OptionalExtension, Row};

use crate::{Content, Result};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS names (
        name TEXT PRIMARY KEY, digest BLOB NOT NULL, is_tree INTEGER NOT NULL, named_at INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, project TEXT NOT NULL,
        lease TEXT NOT NULL, record TEXT NOT NULL
    );
    CREATE INDEX IF NOT EXISTS runs_by_project ON runs (project, number);
";

pub struct Index(Mutex<Connection>);

/// What a name leads to.
#[derive(Debug, Clone, Copy)]
pub struct Named {
    pub content: Content,
    pub since: Timestamp,
}

impl Index {
    pub fn create(path: &Path) -> Result<()> {
        let connection = Connection::open(path)?;
        fs_err::set_permissions(path, Permissions::from_mode(0o600))?;
        connection.pragma_update(None, "journal_mode", "wal")?;
        Ok(connection.execute_batch(SCHEMA)?)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path)?;
        connection.busy_timeout(Duration::from_secs(60))?;
        // A power cut may lose the last commits, but leaves the index whole. Without a checkpoint at
        // each exit, a warm run waits for no sync. Frequent ones keep the log quick to open.
        connection.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 200;")?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        Ok(Self(Mutex::new(connection)))
    }

    pub fn connection(&self) -> MutexGuard<'_, Connection> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn name(&self, name: &str) -> Result<Option<Named>> {
        let query = "SELECT digest, is_tree, named_at FROM names WHERE name = ?";
        let named = |row: &Row| {
            Ok(Named {
                content: content(row)?,
                since: Timestamp::from_second(row.get(2)?).unwrap_or_default(),
            })
        };
        Ok(self.connection().query_row(query, [name], named).optional()?)
    }

    pub fn set_name(&self, name: &str, content: Content) -> Result<()> {
        let row =
            (name, content.digest().0, matches!(content, Content::Tree(_)), Timestamp::now().as_second());
        self.connection().execute("INSERT OR REPLACE INTO names VALUES (?, ?, ?, ?)", row)?;
        Ok(())
    }

    pub fn named_content(&self) -> Result<Vec<Content>> {
        let connection = self.connection();
        let mut query = connection.prepare("SELECT digest, is_tree FROM names")?;
        Ok(query.query_map([], content)?.collect::<Result<_, _>>()?)
    }
}

fn content(row: &Row) -> rusqlite::Result<Content> {
    let digest = Digest(row.get(0)?);
    Ok(if row.get(1)? { Content::Tree(digest) } else { Content::Object(digest) })
}
