//! Moves files between the store and folders that steps control.

use std::io;
use std::path::{Path, PathBuf};

use repro_cache::{Captured, Choice, Lease, Meter, Place, Screen, Stamps, Target, Tree};
use repro_model::IdMap;
use repro_sandbox::Files;
use rustix::fs::OFlags;

use crate::absent_as_none;

#[derive(Clone, Copy, PartialEq)]
pub enum FolderKind {
    /// A folder whose files' times mean nothing, and are not stored.
    Timeless,
    Plain,
    /// A folder of `runner`'s, such as its home. With these ids, other users' files keep their owners.
    Home(Option<IdMap>),
    /// The upper directory of an overlay, which has whiteouts. With these ids, all files keep their owners.
    Upper(Option<IdMap>),
}

/// Stores a folder of the host that steps see at `shown`. A file that holds a secret, or cannot be read, is left out.
pub fn store_folder(
    lease: &Lease,
    folder: &Path,
    shown: &Path,
    kind: FolderKind,
    screen: Screen,
    meter: &dyn Meter,
) -> crate::Result<Captured> {
    let mut capture = lease.capture(Stamps::default(), meter)?;
    capture.screen = screen;
    capture.is_lenient = true;
    capture.with_mtimes = kind != FolderKind::Timeless;
    capture.is_overlay = matches!(kind, FolderKind::Upper(_));
    if let FolderKind::Home(ids) | FolderKind::Upper(ids) = kind {
        capture.ids = ids;
    }
    let directory = fs_err::File::open(folder)?.into_parts().0.into();
    let place = Place { directory, name: ".".into(), shown: shown.into() };
    capture.add(&place, "".as_ref(), &|_, _| Choice { keep: true, descend: true })?;
    Ok(capture.finish()?)
}

/// Opens the place of `path`, if its directory exists. With `enter`, the place is the directory at `path` itself.
pub fn existing_place(files: &Files, path: &Path, enter: bool) -> io::Result<Option<Place>> {
    let (directory, name) = match path.parent().zip(path.file_name()) {
        Some(parts) if !enter => parts,
        _ => (path, ".".as_ref()),
    };
    let directory = absent_as_none(files.resolve(directory, OFlags::PATH | OFlags::DIRECTORY))?;
    Ok(directory.map(|directory| Place { directory, name: name.into(), shown: path.into() }))
}

/// Opens a place as [`existing_place`] does, but first creates the directories that lead to it.
pub fn new_place(files: &Files, path: &Path, enter: bool) -> io::Result<Place> {
    let (directory, name) = if enter || path.file_name().is_none() {
        (files.create_directory(path)?, ".".as_ref())
    } else {
        files.parent_of(path)?
    };
    Ok(Place { directory, name: name.into(), shown: path.into() })
}

/// Writes a whole tree into a folder, which is made if need be.
pub fn write_tree(
    lease: &Lease,
    tree: &Tree,
    files: &Files,
    folder: &Path,
    meter: &dyn Meter,
) -> repro_cache::Result<()> {
    // The folder belongs to a step, so a failure to create it is not the store's.
    let place = new_place(files, folder, true).map_err(repro_cache::Error::File)?;
    lease.restore(tree, &[Target { top: PathBuf::new(), place }], &Stamps::default(), meter)?;
    Ok(())
}
