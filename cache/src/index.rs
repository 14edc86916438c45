//! The SQLite index, and the names in it.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use repro_model::{Digest, LayerId};
use rusqlite::config::DbConfig;
use rusqlite::types::Type;
use rusqlite::{Connection, Params, Row, Transaction, TransactionBehavior};
use serde::de::DeserializeOwned;

use crate::{Content, Named, Result};

const SCHEMA: &str = include_str!("schema.sql");
/// A name's time of use is written at most this often, so that a warm run seldom writes it.
const TOUCH_MS: i64 = 60_000;
/// How long a statement waits for another process to finish writing.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Index(Mutex<Connection>);

impl Index {
    /// Creates the index, or the tables that it lacks.
    pub fn create(path: &Path) -> Result<()> {
        let connection = Connection::open(path)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        fs_err::set_permissions(path, Permissions::from_mode(0o600))?;
        connection.pragma_update(None, "journal_mode", "wal")?;
        Ok(connection.execute_batch(SCHEMA)?)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // A power cut may lose the last commits, but leaves the index whole. Without a checkpoint at
        // each exit, a warm run waits for no sync. Frequent ones keep the log quick to open.
        connection.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 200;")?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        // Chunks are looked up in no order, so their pages should stay in memory. The size is in KiB.
        connection.pragma_update(None, "cache_size", -32_000)?;
        Ok(Self(Mutex::new(connection)))
    }

    pub fn connection(&self) -> MutexGuard<'_, Connection> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns all the rows of a query.
    pub fn rows<T>(
        &self,
        query: &str,
        parameters: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.connection().prepare(query)?.query_map(parameters, read)?.collect::<Result<_, _>>()?)
    }

    /// Runs a statement, and returns how many rows changed.
    pub fn execute(&self, statement: &str, parameters: impl Params) -> Result<usize> {
        Ok(self.connection().execute(statement, parameters)?)
    }

    /// Makes all of these changes or none, and returns once they are on the disk.
    pub fn durably(&self, change: impl FnOnce(&Transaction) -> rusqlite::Result<()>) -> Result<()> {
        let _span = tracing::debug_span!("sync_index").entered();
        let mut connection = self.connection();
        connection.pragma_update(None, "synchronous", "FULL")?;
        let changed = connection
            .transaction_with_behavior(TransactionBehavior::Immediate)
            .and_then(|transaction| change(&transaction).and_then(|()| transaction.commit()));
        connection.pragma_update(None, "synchronous", "NORMAL")?;
        Ok(changed?)
    }

    /// Looks a name up, which counts as a use of it.
    pub fn name(&self, name: &str) -> Result<Option<Named>> {
        let query = "SELECT digest, is_tree, named, used FROM names WHERE name = ?";
        let read = |row: &Row| Ok((Named { content: content(row)?, since: time(row, 2)? }, row.get(3)?));
        let found: Option<(Named, i64)> = self.rows(query, [name], read)?.pop();
        if found.is_some_and(|(_, used)| now() - used > TOUCH_MS) {
            self.execute("UPDATE names SET used = ? WHERE name = ?", (now(), name))?;
        }
        Ok(found.map(|(named, _)| named))
    }

    pub fn set_name(&self, name: &str, content: Content) -> Result<()> {
        let row = (name, content.digest().0, matches!(content, Content::Tree(_)), now());
        self.execute("INSERT OR REPLACE INTO names VALUES (?1, ?2, ?3, ?4, ?4)", row).map(drop)
    }

    /// Adds to a counter, and returns its new value.
    pub fn count(&self, name: &str, more: u64) -> Result<u64> {
        let add = "INSERT INTO counters VALUES (?, ?)
                   ON CONFLICT (name) DO UPDATE SET value = value + excluded.value RETURNING value";
        Ok(self.rows(add, (name, more.cast_signed()), |row| amount(row, 0))?.pop().unwrap_or(more))
    }

    pub fn count_growth(&self, bytes: u64) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.count("size", bytes).map(drop) }
    }

    pub fn count_shrinking(&self, bytes: u64) -> Result<()> {
        self.execute(
            "UPDATE counters SET value = max(0, value - ?) WHERE name = 'size'",
            [bytes.cast_signed()],
        )
        .map(drop)
    }

    pub fn estimated_size(&self) -> Result<u64> {
        let found = self.rows("SELECT value FROM counters WHERE name = 'size'", [], |row| amount(row, 0))?;
        Ok(found.first().copied().unwrap_or(0))
    }

    pub fn note_checkout(&self, layer: LayerId, bytes: u64) -> Result<()> {
        self.execute("INSERT OR REPLACE INTO checkouts VALUES (?, ?)", (layer.0.0, bytes.cast_signed()))?;
        self.count_growth(bytes)
    }
}

pub fn now() -> i64 {
    Timestamp::now().as_millisecond()
}

pub fn time(row: &Row, column: usize) -> rusqlite::Result<Timestamp> {
    Ok(Timestamp::from_millisecond(row.get(column)?).unwrap_or_default())
}

pub fn amount(row: &Row, column: usize) -> rusqlite::Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}

pub fn json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into()))
}

/// Reads content from a row that starts with the columns `digest` and `is_tree`.
pub fn content(row: &Row) -> rusqlite::Result<Content> {
    let digest = Digest(row.get(0)?);
    Ok(if row.get(1)? { Content::Tree(digest) } else { Content::Object(digest) })
}
