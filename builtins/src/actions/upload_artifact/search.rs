//! Finds the files of an artifact.

use std::collections::HashSet;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use repro_cache::{Capture, Choice, Entry, Node, Result, joined};
use repro_core::{Glob, HOME, existing_place, plain_path};
use repro_sandbox::{Files, Kind};
use rustix::fs::OFlags;

pub struct Search<'a> {
    pub files: &'a Files,
    pub glob: Glob,
    pub with_hidden: bool,
    /// Set once the search skips a hidden path that the patterns match.
    pub met_hidden: AtomicBool,
}

impl Search<'_> {
    fn is_directory(&self, path: &Path) -> bool {
        self.files.metadata(path).is_ok_and(|found| found.is_dir())
    }

    /// Returns the patterns' roots and the deepest folder that holds them all. Paths in the artifact are relative to
    /// that folder.
    fn roots(&self) -> Option<(Vec<PathBuf>, PathBuf)> {
        let roots: Vec<PathBuf> = self.glob.roots().into_iter().map(|root| root.path).collect();
        let holds_all = |folder: &&Path| {
            roots.iter().all(|root| root.starts_with(folder))
                && (roots.len() > 1 || self.is_directory(folder))
        };
        let top = roots.first()?.ancestors().find(holds_all)?.into();
        Some((roots, top))
    }

    /// Returns where the files among these entries lie in the sandbox.
    pub fn paths_of(&self, entries: &[Entry]) -> Vec<PathBuf> {
        let top = self.roots().map(|(_, top)| top).unwrap_or_default();
        entries.iter().filter(|entry| !entry.node.is_directory()).map(|entry| top.join(&entry.path)).collect()
    }

    /// Adds the matching files and follows every link, as the real action does. Broken links and links to an enclosing
    /// folder are skipped.
    pub fn add_files(&self, capture: &mut Capture) -> Result<()> {
        let Some((roots, top)) = self.roots() else { return Ok(()) };
        // Each path comes with the real folders that lead to it.
        let mut pending: Vec<(PathBuf, Vec<PathBuf>)> =
            roots.into_iter().map(|root| (root, Vec::new())).collect();
        while let Some((path, above)) = pending.pop() {
            let Some(real) = self.real_path(&path) else { continue };
            self.add(capture, &real, &path, &top, self.is_directory(&real), &above)?;
            for link in capture.take_links().iter().filter(|link| link.file_name().is_some()) {
                let folders = link.ancestors().skip(1).map(|within| joined(&real, within));
                pending.push((path.join(link), above.iter().cloned().chain(folders).collect()));
            }
        }
        Ok(())
    }

    /// Adds the matching paths with their links, modes and empty folders, as replays of release 0.1.0 need.
    pub fn add_with_links(&self, capture: &mut Capture) -> Result<()> {
        let Some((roots, top)) = self.roots() else { return Ok(()) };
        for root in &roots {
            self.add(capture, root, root, &top, self.is_directory(root), &[])?;
        }
        self.replace_stray_links(capture, &top)
    }

    /// Adds what lies at `real`, as if it lay at `path`. The real folders `above` are not entered.
    fn add(
        &self,
        capture: &mut Capture,
        real: &Path,
        path: &Path,
        top: &Path,
        enter: bool,
        above: &[PathBuf],
    ) -> Result<()> {
        let Some(place) = existing_place(self.files, real, enter)? else { return Ok(()) };
        capture.add(&place, path.strip_prefix(top).unwrap_or(path), &|within, is_directory| {
            let path = joined(path, within);
            let (keep, descend) = self.glob.test(&path, is_directory);
            let is_hidden =
                !self.with_hidden && path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"."));
            self.met_hidden.fetch_or(is_hidden && (keep || descend), Ordering::Relaxed);
            let is_cycle = descend && above.contains(&joined(real, within));
            Choice { keep: keep && !is_hidden, descend: descend && !is_hidden && !is_cycle }
        })
    }

    /// Replaces each link to a file of the job outside the artifact with its target, since the link would arrive
    /// broken.
    fn replace_stray_links(&self, capture: &mut Capture, top: &Path) -> Result<()> {
        let kept: HashSet<&Path> =
            capture.entries().iter().flat_map(|entry| entry.path.ancestors()).collect();
        let kept: HashSet<PathBuf> = kept.into_iter().map(|path| joined(top, path)).collect();
        let mut strays = Vec::new();
        capture.entries().retain(|entry| {
            let Node::Link(target) = &entry.node else { return true };
            let path = top.join(&entry.path);
            let stays_within = target.is_relative()
                && plain_path(&path.with_file_name(target)).is_some_and(|plain| kept.contains(&plain));
            let is_stray = |real: &PathBuf| {
                !stays_within
                    && !path.starts_with(real)
                    && [HOME, "/tmp"].iter().any(|own| real.starts_with(own))
            };
            let Some(real) = self.real_path(&path).filter(is_stray) else { return true };
            strays.push((path, real));
            false
        });
        for (path, real) in &strays {
            self.add(capture, real, path, top, self.files.kind(real)? == Kind::Directory, &[])?;
        }
        Ok(())
    }

    /// Resolves all links in `path`, within the sandbox.
    fn real_path(&self, path: &Path) -> Option<PathBuf> {
        let found = self.files.resolve(path, OFlags::PATH).ok()?;
        fs_err::read_link(format!("/proc/self/fd/{}", found.as_raw_fd())).ok()
    }
}
