//! Removes from a built root filesystem what depends on when and where it was built.
//!
//! Times and owners need no work, because a layer's tree holds neither.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use fs_err as fs;
use repro_cache::{LAYER_MTIME, remove_all};
use walkdir::WalkDir;

const REMOVED: [&str; 8] = [
    "etc/hostname",
    "etc/machine-id",
    "var/cache/apt/pkgcache.bin",
    "var/cache/apt/srcpkgcache.bin",
    "var/cache/ldconfig/aux-cache",
    "var/lib/dbus/machine-id",
    "var/lib/systemd/random-seed",
    "run/repro",
];
/// These keep their directories and lose their files.
const CLEARED: [&str; 3] = ["var/log", "var/tmp", "tmp"];
/// Here dpkg and debconf leave backups.
const WITH_BACKUPS: [&str; 2] = ["var/lib/dpkg", "var/cache/debconf"];

pub fn normalise(root: &Path) -> io::Result<()> {
    // The walk follows no link, so nothing outside `root` is touched.
    let entries = WalkDir::new(root).contents_first(true).into_iter().collect::<Result<Vec<_>, _>>()?;
    for entry in entries {
        let path = entry.path().strip_prefix(root).unwrap_or(entry.path());
        let is_file = entry.file_type().is_file();
        let within = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
        let is_backup = within(&WITH_BACKUPS) && entry.file_name().as_encoded_bytes().ends_with(b"-old");
        if REMOVED.iter().any(|removed| path == *removed) || is_file && (within(&CLEARED) || is_backup) {
            remove_all(entry.path())?;
        } else if is_file && path.extension().is_some_and(|extension| extension == "pyc") {
            stamp_bytecode(entry.path())?;
        }
    }
    Ok(())
}

/// Makes `__pycache__/NAME.TAG.pyc` valid for a `NAME.py` that has the layers' mtime. The header is
/// a magic number, flags, and the source's mtime and size (PEP 552).
fn stamp_bytecode(path: &Path) -> io::Result<()> {
    let module = path.file_name().and_then(|name| name.to_str()?.split('.').next()).unwrap_or_default();
    let cache = path.parent().filter(|folder| folder.ends_with("__pycache__"));
    let Some(source) = cache.and_then(|cache| cache.with_file_name(format!("{module}.py")).metadata().ok())
    else {
        return Ok(());
    };
    let header = [0, LAYER_MTIME.seconds as u32, source.len() as u32].map(u32::to_le_bytes);
    fs::OpenOptions::new().write(true).open(path)?.file().write_all_at(header.as_flattened(), 4)
}
