//! Writes the files of a checkout.

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::Mtime;
use repro_core::Result;
use repro_model::CheckoutOptions;
use walkdir::WalkDir;

use super::sparse;
use crate::Repository;
use crate::command::Git;
use crate::repository::{ListedPath, PathState};

/// A submodule's path, and the commit that it is recorded at.
pub type Gitlink = (PathBuf, String);

/// Writes the files that the checkout's own index lists, or those that its patterns choose.
pub fn extract(folder: &Path, options: &CheckoutOptions, should_stop: &dyn Fn() -> bool) -> Result<()> {
    let git_dir = folder.join(".git");
    let git = |name| Git::isolated(&git_dir, Some(folder), name).until(should_stop);
    if options.sparse.is_empty() {
        return git("checkout-index").args(["--all"]).run();
    }
    fs::write(git_dir.join("info/sparse-checkout"), sparse::patterns(options))?;
    fs::remove_file(git_dir.join("index"))?;
    git("read-tree").args(["--reset", "-u", "HEAD"]).run()
}

/// Lists the submodules in the index of a checkout that we made.
pub fn gitlinks(git_dir: &Path, folder: &Path) -> Result<Vec<Gitlink>> {
    let checkout = Repository { git_dir: git_dir.into(), work_tree: Some(folder.into()), quarantine: None };
    let gitlink = |entry: ListedPath| {
        if let PathState::Submodule(commit) = entry.state { Some((entry.path, commit)) } else { None }
    };
    Ok(checkout.list(folder)?.into_iter().filter_map(gitlink).collect())
}

/// Gives everything outside `.git` one mtime.
pub fn stamp(folder: &Path, mtime: Mtime) -> io::Result<()> {
    for entry in WalkDir::new(folder).into_iter().filter_entry(|entry| entry.file_name() != ".git") {
        mtime.apply(entry?.path())?;
    }
    Ok(())
}
