//! Writes the files of a checkout.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use fs_err::os::unix::fs::OpenOptionsExt;
use rayon::prelude::*;
use repro_cache::Mtime;
use walkdir::WalkDir;

use super::Repository;
use super::command::Git;
use super::repository::{Listed, State};
use crate::Result;
use crate::glob::absent_as_none;

/// A submodule's path, and the commit that it is recorded at.
pub type Gitlink = (PathBuf, String);

/// Copies the user's files as they are now, with the two modes that git knows.
pub fn copy<'a>(
    repository: &Repository,
    source: &Path,
    folder: &Path,
    git: impl Fn(&'static str) -> Git<'a>,
) -> Result<Vec<Gitlink>> {
    let mut listed = repository.list(source)?;
    // A tracked directory may have been deleted, or replaced by a link that must not be followed.
    let parents: BTreeSet<PathBuf> =
        listed.iter().flat_map(|entry| entry.path.ancestors().skip(1)).map(Into::into).collect();
    let mut made = BTreeSet::from([Path::new("")]);
    for parent in &parents {
        let is_directory = || source.join(parent).symlink_metadata().is_ok_and(|found| found.is_dir());
        if parent.parent().is_some_and(|above| made.contains(above)) && is_directory() {
            fs::create_dir(folder.join(parent))?;
            made.insert(parent);
        }
    }
    let is_left_out = |entry: &mut Listed| entry.state == State::Sparse && !source.join(&entry.path).exists();
    let left_out: Vec<Listed> = listed.extract_if(.., is_left_out).collect();
    listed.retain(|entry| entry.path.parent().is_some_and(|parent| made.contains(parent)));
    listed.par_iter().with_min_len(64).try_for_each(|entry| match entry.state {
        State::Submodule(_) => fs::create_dir(folder.join(&entry.path)),
        _ => copy_file(&source.join(&entry.path), &folder.join(&entry.path)),
    })?;
    if !left_out.is_empty() {
        let paths = left_out.iter().flat_map(|entry| [entry.path.as_os_str().as_bytes(), b"\0"]).flatten();
        git("checkout-index").args(["-z", "--stdin"]).input(paths.copied().collect()).bytes()?;
    }
    // What the user has added or removed is tracked or not as it will be once committed.
    let staged = repository
        .git("diff-index")
        .args(["--cached", "--diff-filter=AD", "--no-renames", "--name-only", "-z", "HEAD"])
        .bytes()?;
    if !staged.is_empty() {
        git("update-index")
            .args(["--add", "--remove", "--replace", "--ignore-submodules", "-z", "--stdin"])
            .input(staged)
            .bytes()?;
    }
    Ok(gitlinks(listed))
}

fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    match absent_as_none(fs::symlink_metadata(from))? {
        Some(found) if found.is_symlink() => fs::os::unix::fs::symlink(fs::read_link(from)?, to),
        Some(found) if found.is_file() => {
            let mode = if found.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
            let mut copy = fs::OpenOptions::new().write(true).create_new(true).mode(mode).open(to)?;
            io::copy(fs::File::open(from)?.file_mut(), copy.file_mut()).map(drop)
        }
        _ => Ok(()),
    }
}

/// Writes the files that the checkout's own index lists.
pub fn extract<'a>(
    folder: &Path,
    git: impl Fn(&'static str) -> Git<'a>,
    find_submodules: bool,
) -> Result<Vec<Gitlink>> {
    git("checkout-index").args(["--all"]).bytes()?;
    match Repository::at(folder).filter(|_| find_submodules) {
        Some(checkout) => Ok(gitlinks(checkout.list(folder)?)),
        None => Ok(Vec::new()),
    }
}

fn gitlinks(listed: Vec<Listed>) -> Vec<Gitlink> {
    let gitlink = |entry: Listed| {
        if let State::Submodule(commit) = entry.state { Some((entry.path, commit)) } else { None }
    };
    listed.into_iter().filter_map(gitlink).collect()
}

/// Gives everything outside `.git` one mtime.
pub fn stamp(folder: &Path, mtime: Mtime) -> io::Result<()> {
    let mut entries = WalkDir::new(folder).into_iter().filter_entry(|entry| entry.file_name() != ".git");
    entries.try_for_each(|entry| mtime.apply(entry?.path()))
}
