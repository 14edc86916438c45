//! Lists a folder that steps write to, while none is running.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use repro_cache::Mtime;

/// What `stat` tells of a file. Any change to the file changes this, once the clock has ticked.
#[derive(Clone, Copy, PartialEq)]
pub struct Seen {
    pub inode: u64,
    pub mode: u32,
    pub size: u64,
    pub mtime: Mtime,
    pub ctime: Mtime,
}

impl From<Metadata> for Seen {
    fn from(found: Metadata) -> Self {
        let time = |seconds, nanoseconds: i64| Mtime { seconds, nanoseconds: nanoseconds as u32 };
        let mtime = time(found.mtime(), found.mtime_nsec());
        let ctime = time(found.ctime(), found.ctime_nsec());
        Self { inode: found.ino(), mode: found.mode(), size: found.size(), mtime, ctime }
    }
}

impl Seen {
    pub fn kind(&self) -> rustix::fs::FileType {
        rustix::fs::FileType::from_raw_mode(self.mode)
    }
}

/// This test is given the path that steps know. A folder that it refuses is not entered.
pub type Wanted<'w> = &'w (dyn Fn(&Path, &Seen) -> bool + Sync);

/// All that is wanted below `folder`, by its path below `shown`.
pub fn survey(folder: &Path, shown: &Path, is_wanted: Wanted) -> io::Result<Vec<(PathBuf, Seen)>> {
    let mut all = Vec::new();
    let mut level = vec![shown.to_owned()];
    while !level.is_empty() {
        let list = |inside: &PathBuf| {
            let entries = std::fs::read_dir(folder.join(inside.strip_prefix(shown).unwrap_or(inside)))?;
            let found = entries.map(|entry| {
                entry.and_then(|entry| Ok((inside.join(entry.file_name()), entry.metadata()?.into())))
            });
            found.filter(|found| found.as_ref().map_or(true, |(path, seen)| is_wanted(path, seen))).collect()
        };
        let found: Vec<Vec<(PathBuf, Seen)>> = level.par_iter().map(list).collect::<io::Result<_>>()?;
        level = found
            .iter()
            .flatten()
            .filter(|(_, seen)| seen.kind().is_dir())
            .map(|(path, _)| path.clone())
            .collect();
        all.extend(found.into_iter().flatten());
    }
    Ok(all)
}

/// What is new or changed, and what is gone or has become another kind of thing, with how that was.
pub fn compare(
    before: Vec<(PathBuf, Seen)>,
    after: Vec<(PathBuf, Seen)>,
) -> (HashMap<PathBuf, Option<Seen>>, HashMap<PathBuf, Seen>) {
    let mut gone: HashMap<_, _> = before.into_iter().collect();
    let mut changed = HashMap::new();
    for (path, now) in after {
        let old = gone.get(&path).filter(|old| old.kind() == now.kind()).copied();
        if old.is_some() {
            gone.remove(&path);
        }
        if old != Some(now) {
            changed.insert(path, old);
        }
    }
    (changed, gone)
}
