//! Removes from a built layer what depends on when and where it was built.
//!
//! Times and owners need no work, because a layer's tree holds neither.

use std::fs::Permissions;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use fs_err::os::unix::fs::FileExt;
use repro_cache::{LAYER_MTIME, OPAQUE, remove_all};
use repro_sandbox::Files;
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
/// These folders keep their subfolders and lose their files.
const CLEARED: [&str; 4] = ["var/log", "var/tmp", "var/cache/man", "tmp"];
/// dpkg and debconf leave backups in these folders.
const WITH_BACKUPS: [&str; 2] = ["var/lib/dpkg", "var/cache/debconf"];

/// Normalises `root`, which was the upper directory of an overlay on the layers `below`.
pub fn normalise(root: &Path, below: &[PathBuf]) -> io::Result<()> {
    // The walk follows no link, so nothing outside `root` is touched.
    let entries =
        WalkDir::new(root).min_depth(1).contents_first(true).into_iter().collect::<Result<Vec<_>, _>>()?;
    let files = Files::under(root)?;
    let below = below.iter().map(|layer| Files::under(layer)).collect::<io::Result<Vec<_>>>()?;
    for entry in entries {
        let path = entry.path().strip_prefix(root).unwrap_or(entry.path());
        if REMOVED.iter().any(|removed| path == *removed)
            || entry.file_type().is_file() && is_disposable(path)
        {
            remove_all(entry.path())?;
        } else if entry.file_type().is_file() && path.extension().is_some_and(|extension| extension == "pyc")
        {
            stamp_bytecode(&files, path, entry.path())?;
        } else if entry.file_type().is_dir() && !below.iter().any(|layer| layer.kind(path).is_ok()) {
            // Some kernels make new directories opaque to save lookups. That would hide other layers.
            rustix::fs::lremovexattr(entry.path(), OPAQUE).ok();
        }
    }
    Ok(())
}

fn is_disposable(file: &Path) -> bool {
    let within = |folders: &[&str]| folders.iter().any(|folder| file.starts_with(folder));
    let name = file.file_name().unwrap_or_default().as_encoded_bytes();
    // fontconfig's caches hold times and random ids, and it makes them again when it needs them.
    let is_font_cache =
        name == b".uuid" || file.parent().is_some_and(|folder| folder.ends_with("cache/fontconfig"));
    within(&CLEARED) || is_font_cache || within(&WITH_BACKUPS) && name.ends_with(b"-old")
}

/// Makes `__pycache__/NAME.TAG.pyc` valid for a `NAME.py` that has the layers' mtime. The header is
/// a magic number, flags since Python 3.7 (PEP 552), and the source's mtime and size.
fn stamp_bytecode(files: &Files, path: &Path, on_host: &Path) -> io::Result<()> {
    const FIRST_WITH_FLAGS: u16 = 3392;
    let module =
        path.file_name().and_then(|name| name.to_str()?.split(".cpython-").next()).unwrap_or_default();
    let cache = path.parent().filter(|folder| folder.ends_with("__pycache__"));
    let source = cache.and_then(|cache| files.metadata(&cache.with_file_name(format!("{module}.py"))).ok());
    let mut magic = [0; 2];
    let Some(source) =
        source.filter(|_| files.open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok())
    else {
        return Ok(());
    };
    let header = [0, LAYER_MTIME.seconds as u32, source.len() as u32].map(u32::to_le_bytes);
    let header = &header[usize::from(u16::from_le_bytes(magic) < FIRST_WITH_FLAGS)..];
    fs::set_permissions(on_host, Permissions::from_mode(0o644))?;
    fs::OpenOptions::new().write(true).open(on_host)?.write_all_at(header.as_flattened(), 4)
}
