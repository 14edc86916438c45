//! Copies of trees that are made ahead, so that the next run only moves one into place.
//!
//! Each use, such as a project's checkout or the paths of a cache, has a kept directory for one spare. The spare is
//! a folder named by its tree's digest, which holds `files` and their `stamps`. It was checked as it was copied,
//! and synced before it got that name. No step has seen it.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use fs_err::{self as fs, File};
use rayon::prelude::*;
use repro_model::Digest;
use rustix::fs::{AtFlags, CWD, OFlags, RenameFlags};

use crate::disk_usage::allocated_size;
use crate::error::with_path;
use crate::threads::for_files;
use crate::{
    Content, Entry, Lease, Meter, Mtime, Node, Place, Result, Stamps, Store, Target, Totals, Tree, remove_all,
};

/// A tree with fewer files and fewer bytes than this gets no spare, since copying it is about as quick.
const WORTHWHILE: Totals = Totals { files: 1000, bytes: 32 << 20 };

/// A spare that a lease has taken.
pub struct Spare {
    pub tree: Digest,
    folder: PathBuf,
}

/// Returns the target that restores a whole tree into `folder`.
fn whole_target(folder: &Path) -> Result<Target> {
    let place = Place {
        directory: File::open(folder)?.into_parts().0.into(),
        name: ".".into(),
        shown: folder.into(),
    };
    Ok(Target { top: PathBuf::new(), place })
}

impl Store {
    /// Makes a spare of a tree in `place`, replacing any other. `scratch` is the folder of a lease that holds the
    /// tree.
    pub(crate) fn make_spare(&self, place: &Path, digest: Digest, scratch: &Path) -> Result<()> {
        let _lock = self.lock(&place.to_string_lossy())?;
        let tree = self.read_tree(digest)?;
        let room = tree
            .entries()
            .iter()
            .map(|entry| allocated_size(entry.node.object().map_or(1, |(_, size)| size)))
            .sum::<u64>();
        let disk = rustix::fs::statvfs(place).map_err(with_path(place))?;
        // Only root could delete a read-only folder from the store with a plain `rm -rf`.
        let is_locked = |entry: &crate::Entry| matches!(entry.node, crate::Node::Directory { mode, .. } if mode & 0o700 != 0o700);
        if !rustix::process::geteuid().is_root() && tree.entries().iter().any(is_locked) {
            return Ok(());
        }
        // A spare only saves time, so it may take at most half of the free space.
        if place.join(digest.hex()).exists() || disk.f_bavail * disk.f_frsize < 2 * room {
            return Ok(());
        }
        for old in fs::read_dir(place)? {
            // The old spare is deleted with the lease's folder.
            let aside = scratch.join(format!("old-{:x}", fastrand::u64(..)));
            fs::rename(old?.path(), aside).ok();
        }
        let staged = scratch.join(format!("spare-{:x}", fastrand::u64(..)));
        fs::create_dir(&staged)?;
        fs::create_dir(staged.join("files"))?;
        self.restore(&tree, &[whole_target(&staged.join("files"))?], &Stamps::default(), &(), scratch)?
            .keep(&staged.join("stamps"));
        rustix::fs::syncfs(File::open(&staged)?).map_err(with_path(&staged))?;
        fs::write(staged.join("room"), room.to_string())?;
        fs::rename(staged, place.join(digest.hex()))?;
        self.index.count_growth(room)
    }
}

impl Lease<'_> {
    /// Asks for a spare of a tree to be made for this use when the lease ends. The lease must hold the tree. The
    /// request replaces any earlier one for the same use.
    pub fn request_spare(&self, usage: &str, tree: Digest, totals: Totals) -> Result<()> {
        if self.store.tidies_later && (totals.files >= WORTHWHILE.files || totals.bytes >= WORTHWHILE.bytes) {
            let place = self.kept_directory("spare", usage)?;
            let mut spare_requests =
                self.spare_requests.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            spare_requests.retain(|(other, _)| *other != place);
            spare_requests.push((place, tree));
        }
        Ok(())
    }

    /// Takes the spare for this use, if there is one. If `tree` is given, the spare must be of that tree.
    pub fn take_spare(&self, usage: &str, tree: Option<Digest>) -> Result<Option<Spare>> {
        let found =
            std::fs::read_dir(self.store.kept_path("spare", usage)).into_iter().flatten().flatten().find_map(
                |entry| {
                    let own = Digest::from_hex(&entry.file_name().to_string_lossy()).ok()?;
                    tree.is_none_or(|wanted| wanted == own).then_some((own, entry.path()))
                },
            );
        let Some((tree, path)) = found else { return Ok(None) };
        let folder = self.directory("spare")?;
        // Another run may take the spare first.
        if !self.hold(Content::Tree(tree))? || fs::rename(path, &folder).is_err() {
            return Ok(None);
        }
        let room = fs::read_to_string(folder.join("room")).ok().and_then(|text| text.parse().ok());
        self.store.index.count_shrinking(room.unwrap_or(0))?;
        Ok(Some(Spare { tree, folder }))
    }

    /// Whether a spare could be moved to these places: they are free, and on the store's own mount.
    pub fn could_move_to(&self, targets: &[Target]) -> bool {
        let mount = |folder: &dyn AsFd| {
            rustix::fs::statx(folder.as_fd(), "", AtFlags::EMPTY_PATH, rustix::fs::StatxFlags::MNT_ID)
                .ok()
                .map(|found| found.stx_mnt_id)
        };
        let is_free =
            |place: &Place| match place.open(place.name.as_ref(), OFlags::RDONLY | OFlags::DIRECTORY) {
                Ok(folder) => {
                    mount(&folder) == mount(&place.directory)
                        // An empty directory lists only `.` and `..`.
                        && rustix::fs::Dir::new(folder).is_ok_and(|names| names.take(3).count() == 2)
                }
                Err(error) => error == rustix::io::Errno::NOENT,
            };
        let is_apart = |one: &Target| {
            targets.iter().filter(|other| other.place.shown.starts_with(&one.place.shown)).count() == 1
        };
        targets.iter().all(|target| {
            is_apart(target)
                && mount(&target.place.directory) == mount(&self.store.objects)
                && is_free(&target.place)
        })
    }

    /// Returns a new folder with the tree's files, all with this mtime. If a spare is given, with its own tree,
    /// only the differences are written.
    pub fn lay_out(
        &self,
        tree: &Tree,
        spare: Option<(Spare, &Tree)>,
        mtime: Mtime,
        meter: &dyn Meter,
    ) -> Result<PathBuf> {
        let Some((spare, old)) = spare else {
            let folder = self.directory("files")?;
            self.store.copy(tree, &folder, mtime)?;
            return Ok(folder);
        };
        let folder = spare.folder.join("files");
        let is_mode_only = |entry: &Entry| {
            entry.node.is_directory() && tree.get(&entry.path).is_some_and(|new| new.node.is_directory())
        };
        let gone: Vec<&Entry> = old.beyond(tree).filter(|entry| !is_mode_only(entry)).collect();
        gone.iter().rev().try_for_each(|entry| remove_all(&folder.join(&entry.path)))?;
        let new = Tree::with_parents(tree.beyond(old).cloned().collect())?;
        if !new.entries().is_empty() {
            self.restore(&new, &[whole_target(&folder)?], &Stamps::default(), meter)?;
        }
        let top = whole_target(&folder)?.place.directory;
        let times = mtime.timestamps();
        let touch = |entry: &Entry| {
            rustix::fs::utimensat(&top, &entry.path, &times, AtFlags::SYMLINK_NOFOLLOW)
                .map_err(with_path(&folder))
        };
        for_files(tree.entries().len(), || {
            Ok(tree.entries().par_iter().with_min_len(256).try_for_each(touch)?)
        })?;
        Ok(folder)
    }
}

impl Spare {
    /// Moves the files to targets that [`Lease::could_move_to`] accepts, and their stamps to the file `stamps`.
    pub fn move_to(self, tree: &Tree, targets: &[Target], stamps: &Path) -> Result<()> {
        for Target { top, place } in targets {
            let from = self.folder.join("files").join(top);
            let flags = RenameFlags::NOREPLACE;
            let fault = place.file_error("".as_ref());
            // An existing folder is filled rather than replaced, since it may be a process's working directory.
            let Ok(folder) = place.open(place.name.as_ref(), OFlags::RDONLY | OFlags::DIRECTORY) else {
                rustix::fs::renameat_with(CWD, &from, &place.directory, &place.name, flags).map_err(fault)?;
                continue;
            };
            for name in fs::read_dir(&from)?
                .map(|entry| entry.map(|entry| entry.file_name()))
                .collect::<Result<Vec<_>, _>>()?
            {
                rustix::fs::renameat_with(CWD, from.join(&name), &folder, name, flags).map_err(&fault)?;
            }
            if let Some(Entry { mtime: Some(mtime), node: Node::Directory { mode, .. }, .. }) = tree.get(top)
            {
                rustix::fs::futimens(&folder, &mtime.timestamps())
                    .and_then(|()| rustix::fs::fchmod(&folder, u32::from(*mode).into()))
                    .ok();
            }
        }
        Ok(fs::rename(self.folder.join("stamps"), stamps)?)
    }
}
