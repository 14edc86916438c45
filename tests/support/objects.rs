//! Harms the packed objects of a store, as a disk or a hand might.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use repro_model::Digest;
use rusqlite::Connection;

fn index(home: &Path) -> Connection {
    Connection::open(home.join("index.sqlite")).unwrap()
}

/// Alters the block that holds this content. The other files of its batch are damaged with it.
pub fn damage(home: &Path, content: &str) {
    let query = "SELECT pack, offset + length / 2 FROM chunks WHERE digest = ?";
    let (pack, middle): (i64, u32) =
        index(home).query_row(query, [Digest::of(content).0], |row| row.try_into()).unwrap();
    let pack = File::options().write(true).open(home.join(format!("packs/{pack:016x}"))).unwrap();
    pack.write_all_at(b"evil", middle.into()).unwrap();
}

/// Makes the store lose this content, and nothing else.
pub fn lose(home: &Path, content: &str) {
    assert_eq!(index(home).execute("DELETE FROM chunks WHERE digest = ?", [Digest::of(content).0]), Ok(1));
}
