//! The folder in which ccache keeps its objects: filling it before the first step, and reading it after the last.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use repro_cache::{CacheEntry, Captured, Choice, Entry, LAYER_MTIME, Lease, Node, Screen, Stamps, Tree};
use repro_core::{Host, Result, existing_place, write_tree};
use repro_model::{CompilerCacheUse, LayerId};
use repro_sandbox::Files;

/// These lie in the folder, as `ccache.conf` says.
const OBJECTS: &str = "objects";
const LOG: &str = "log";
const MAX_LOG_BYTES: u64 = 256 << 20;

pub struct CompiledObjects {
    pub(super) folder: PathBuf,
    /// The layers of the job's system, which name the entry that it saves.
    pub system: Vec<LayerId>,
    /// The entries that the folder was filled from.
    pub restored: Vec<CacheEntry>,
    pub used: CompilerCacheUse,
    /// The objects must not leave this machine.
    pub is_private: bool,
}

impl CompiledObjects {
    /// An entry that cannot be restored costs only a warning.
    pub(super) fn restore(
        host: &Host,
        lease: &Lease,
        system: Vec<LayerId>,
        entries: Vec<CacheEntry>,
    ) -> Result<Self> {
        let folder = lease.directory("compiled")?;
        fs_err::create_dir(folder.join(OBJECTS))?;
        // Steps may compile as any user.
        for open in [&folder, &folder.join(OBJECTS)] {
            fs_err::set_permissions(open, PermissionsExt::from_mode(0o777))?;
        }
        let files = Files::under(&folder)?;
        let mut written = HashSet::new();
        let mut restored = Vec::new();
        for entry in entries {
            let write =
                |tree| write_tree(lease, &unwritten(&tree, &mut written)?, &files, OBJECTS.as_ref(), &());
            match lease.store().read_tree(entry.tree).and_then(write) {
                Ok(()) => restored.push(entry),
                Err(fault) => {
                    host.warn(&format!("the compiler cache `{}` was not restored: {fault}", entry.key));
                    lease.store().drop_if_damaged(&entry, fault).ok();
                }
            }
        }
        Ok(Self { folder, system, restored, used: CompilerCacheUse::default(), is_private: false })
    }

    pub(super) fn finish(self, is_private: bool) -> Self {
        let log = Files::under(&self.folder).and_then(|files| files.open(LOG.as_ref()));
        let used = log.map(|log| count(BufReader::new(log.take(MAX_LOG_BYTES)))).unwrap_or_default();
        Self { used, is_private: is_private || self.restored.iter().any(|entry| entry.is_private), ..self }
    }

    /// Stores the objects that the job has made or taken, but for those in which `screen` finds a secret.
    pub fn store_used(&self, lease: &Lease, screen: &Screen) -> Result<Captured> {
        let mut capture = lease.capture(Stamps::default(), &())?;
        capture.screen = screen.clone();
        capture.with_mtimes = false;
        capture.is_lenient = true;
        // A hit gives its file the present time.
        let is_used = |path: &Path| {
            let found = self.folder.join(OBJECTS).join(path).symlink_metadata();
            found.is_ok_and(|found| found.is_file() && found.mtime() != LAYER_MTIME.seconds)
        };
        if let Some(place) = existing_place(&Files::under(&self.folder)?, OBJECTS.as_ref(), true)? {
            let select = |path: &Path, _| Choice { keep: is_object(path) && is_used(path), descend: true };
            capture.add(&place, "".as_ref(), &select)?;
        }
        Ok(capture.finish()?)
    }
}

/// ccache names an object by a hash, and spreads the first digits of that over folders. Its counters, locks and
/// unfinished files have other names.
fn is_object(path: &Path) -> bool {
    let digits = path.as_os_str().as_encoded_bytes().iter().filter(|byte| **byte != b'/');
    digits.clone().count() == 40 && digits.clone().all(u8::is_ascii_hexdigit)
}

/// Returns the tree's objects that are not among `written` yet, open to all users and with the time that marks them as unused.
fn unwritten(tree: &Tree, written: &mut HashSet<PathBuf>) -> repro_cache::Result<Tree> {
    let open = |entry: &Entry| {
        let node = match entry.node {
            Node::Directory { .. } => Node::Directory { mode: 0o777, opaque: false },
            Node::File { size, digest, crc, .. }
                if is_object(&entry.path) && written.insert(entry.path.clone()) =>
            {
                Node::File { mode: 0o666, size, digest, crc }
            }
            _ => return None,
        };
        Some(Entry { mtime: Some(LAYER_MTIME), ..Entry::new(&entry.path, node) })
    };
    Tree::new(tree.entries().iter().filter_map(open).collect())
}

/// For each call, the log has a comment with the source's name, and then the names of the counters that it raised.
fn count(log: impl BufRead) -> CompilerCacheUse {
    let mut calls: u32 = 0;
    let mut used = CompilerCacheUse::default();
    for line in log.split(b'\n').map_while(std::io::Result::ok) {
        match line.as_slice() {
            [b'#', ..] => calls += 1,
            b"preprocessed_cache_hit" => used.hits += 1,
            b"cache_miss" => used.misses += 1,
            _ => {}
        }
    }
    CompilerCacheUse { uncacheable: calls.saturating_sub(used.hits + used.misses), ..used }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_counts_once() {
        let log = "# a.c\nlocal_storage_hit\npreprocessed_cache_hit\n# b.c\ncache_miss\npreprocessed_cache_miss\n\
                   # c.c\ncompile_failed\npreprocessed_cache_miss\n";
        assert_eq!(count(log.as_bytes()), CompilerCacheUse { hits: 1, misses: 1, uncacheable: 1 });
    }

    #[test]
    fn settings_and_counters_are_no_objects() {
        let object = "d/3/f5f7787b6f6401c621dc929ce3ee897c32cd39";
        assert!(is_object(object.as_ref()));
        for other in ["ccache.conf", "d/3/stats", "d/3", &format!("{object}.tmp")] {
            assert!(!is_object(other.as_ref()), "{other}");
        }
    }
}
