//! Remembers what files held, so that one which has not changed is not read again.
//!
//! A file's stamp covers its path, inode, size, mtime and ctime. Every change sets the ctime, but only
//! to the clock's current tick. So a stamp counts only if that tick was over when the content was known.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use fs_err::File;
use rayon::prelude::*;
use repro_model::Digest;
use rustix::fs::Stat;
use rustix::time::{ClockId, clock_gettime};

const HEADER: &[u8; 15] = b"repro-stamps 1\n";
const KEY: usize = 16;
/// The tick, in nanoseconds, of a filesystem that keeps no fractions of a second.
const COARSE_TICK: i128 = 2_000_000_000;

/// What one file held: a key that is hashed from its path and metadata, then its digest, then its CRC-32.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp([u8; KEY + 32 + 4]);

/// The stamps of a tree's files. On disk they are a header, the sorted stamps, and the CRC-32 of those.
#[derive(Default)]
pub struct Stamps {
    sorted: Vec<Stamp>,
    /// Where each [`bucket`] starts.
    starts: Vec<usize>,
}

/// Returns which of `count` buckets a key falls in. Keys are hashes, so they spread evenly, and a lookup reads
/// about one stamp.
fn bucket(key: &[u8], count: usize) -> usize {
    let leading = u64::from_be_bytes(std::array::from_fn(|index| key[index]));
    ((u128::from(leading) * count as u128) >> u64::BITS) as usize
}

fn key(path: &Path, found: &Stat) -> [u8; KEY] {
    let numbers = [
        found.st_ino.into(),
        found.st_size.into(),
        nanoseconds(found.st_mtime, found.st_mtime_nsec),
        ctime(found),
    ];
    let digest =
        Digest::of([numbers.map(i128::to_le_bytes).as_flattened(), path.as_os_str().as_bytes()].concat());
    std::array::from_fn(|index| digest.0[index])
}

fn nanoseconds(seconds: impl Into<i128>, fraction: impl Into<i128>) -> i128 {
    seconds.into() * 1_000_000_000 + fraction.into()
}

fn ctime(found: &Stat) -> i128 {
    nanoseconds(found.st_ctime, found.st_ctime_nsec)
}

fn tick() -> i128 {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    nanoseconds(now.tv_sec, now.tv_nsec)
}

/// Whether any change from now on gives the file another ctime.
pub fn is_settled(found: &Stat) -> bool {
    is_over(ctime(found), tick())
}

fn is_over(ctime: i128, now: i128) -> bool {
    ctime + if ctime % 1_000_000_000 == 0 { COARSE_TICK } else { 0 } < now
}

/// Whether the file will be settled after [`wait_for_clock_tick`]. It will not on a filesystem that keeps only whole
/// seconds.
pub fn settles_soon(found: &Stat) -> bool {
    found.st_ctime_nsec != 0
}

/// Waits until the files that were just written are settled.
pub fn wait_for_clock_tick() {
    let now = clock_gettime(ClockId::Realtime);
    for _ in 0..100 {
        if tick() > nanoseconds(now.tv_sec, now.tv_nsec) {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Stamp {
    pub fn new(path: &Path, found: &Stat, digest: Digest, crc: u32) -> Self {
        let mut bytes = [0; _];
        let parts = key(path, found).into_iter().chain(digest.0).chain(crc.to_le_bytes());
        for (byte, part) in bytes.iter_mut().zip(parts) {
            *byte = part;
        }
        Self(bytes)
    }

    pub fn digest(&self) -> Digest {
        Digest(std::array::from_fn(|index| self.0[KEY + index]))
    }

    pub fn crc(&self) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.0[KEY + 32 + index]))
    }
}

impl Stamps {
    pub(crate) fn new(mut sorted: Vec<Stamp>) -> Self {
        sorted.par_sort_unstable();
        let mut starts = Vec::with_capacity(sorted.len());
        for (index, stamp) in sorted.iter().enumerate() {
            starts.resize(bucket(&stamp.0, sorted.len()) + 1, index);
        }
        Self { sorted, starts }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.sorted.is_empty()
    }

    /// Returns the stamp of the file that has this path in its tree, if the file has not changed.
    pub(crate) fn find(&self, path: &Path, found: &Stat) -> Option<Stamp> {
        if self.is_empty() {
            return None;
        }
        let key = key(path, found);
        let near = &self.sorted[*self.starts.get(bucket(&key, self.sorted.len()))?..];
        near.iter().find(|stamp| stamp.0[..KEY] >= key[..]).filter(|stamp| stamp.0[..KEY] == key).copied()
    }

    /// Reads stamps from a file. A missing or damaged file gives no stamps.
    pub fn load(path: &Path) -> Self {
        Self::read(path).ok().flatten().unwrap_or_default()
    }

    fn read(path: &Path) -> io::Result<Option<Self>> {
        let mut file = BufReader::new(File::open(path)?);
        let count =
            (file.get_ref().metadata()?.len() as usize).saturating_sub(HEADER.len()) / size_of::<Stamp>();
        let mut header = [0; HEADER.len()];
        let mut stamps = vec![Stamp([0; _]); count];
        let mut crc = [0; 4];
        file.read_exact(&mut header)?;
        stamps.iter_mut().try_for_each(|stamp| file.read_exact(&mut stamp.0))?;
        file.read_exact(&mut crc)?;
        Ok(Some(Self::new(stamps)).filter(|stamps| header == *HEADER && stamps.crc() == crc))
    }

    fn crc(&self) -> [u8; 4] {
        let mut crc = crc32fast::Hasher::new();
        for stamp in &self.sorted {
            crc.update(&stamp.0);
        }
        crc.finalize().to_le_bytes()
    }

    /// Writes the stamps to a file. They only save time, so a failure is ignored.
    pub fn keep(&self, path: &Path) {
        let write = || {
            // Some filesystems flush a file at once if it was truncated and rewritten, so the old one is deleted.
            std::fs::remove_file(path).ok();
            let mut file = BufWriter::with_capacity(64 << 10, File::create(path)?);
            file.write_all(HEADER)?;
            self.sorted.iter().try_for_each(|stamp| file.write_all(&stamp.0))?;
            file.write_all(&self.crc()).and_then(|()| file.flush())
        };
        write().ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kept_stamp_is_found_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let found = rustix::fs::stat(folder.path()).unwrap();
        let file = folder.path().join("stamps");
        let name = |number: u32| std::path::PathBuf::from(number.to_string());
        for count in [0, 1, 2, 3, 50, 5000] {
            let all = (0..count).map(|number| Stamp::new(&name(number), &found, Digest::of(""), number));
            Stamps::new(all.collect()).keep(&file);
            let stamps = Stamps::load(&file);
            for number in 0..count + 100 {
                let crc = stamps.find(&name(number), &found).map(|stamp| stamp.crc());
                assert_eq!(crc, (number < count).then_some(number));
            }
        }
    }

    #[test]
    fn a_change_in_the_current_tick_is_not_over() {
        const SECOND: i128 = 1_000_000_000;
        assert!(!is_over(5 * SECOND + 4, 5 * SECOND + 4));
        assert!(is_over(5 * SECOND + 4, 5 * SECOND + 8));
        assert!(!is_over(5 * SECOND, 6 * SECOND + 8), "whole seconds may hide two");
        assert!(is_over(5 * SECOND, 7 * SECOND + 8));
    }
}
