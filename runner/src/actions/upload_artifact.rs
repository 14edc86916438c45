//! `actions/upload-artifact`.

use std::collections::HashSet;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use repro_cache::{Capture, Choice, IfPresent, Node, Stamps, Totals, joined};
use repro_sandbox::{Files, Kind};
use rustix::fs::OFlags;

use super::{Action, Post, Role};
use crate::caching::existing_place;
use crate::github::HOME;
use crate::glob::Glob;
use crate::job::{ActionStep, StepError, StepResult};

pub struct UploadArtifact;

impl Action for UploadArtifact {
    fn inputs(&self) -> &'static [&'static str] {
        // The last two concern the zip file, and there is none.
        &[
            "name",
            "path",
            "if-no-files-found",
            "retention-days",
            "overwrite",
            "include-hidden-files",
            "compression-level",
            "archive",
        ]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn run(&self, step: &mut ActionStep) -> StepResult<Option<Post>> {
        let (patterns, if_none) = (step.input("path"), step.input_or("if-no-files-found", "warn"));
        if patterns.is_empty() {
            return Err(StepError::failed("the input `path` is required"));
        }
        if !["warn", "error", "ignore"].contains(&if_none) {
            return Err(StepError::failed(format!(
                "`if-no-files-found` must be warn, error or ignore, not `{if_none}`"
            )));
        }
        // `master` has stood still since before v4.
        let is_master = step.git_ref() == "master";
        let merges = is_master || step.is_before((4, 0));
        let had_hidden = is_master || step.is_before((3, 2)) || !merges && step.is_before((4, 4));
        let search = Search {
            files: step.files(),
            glob: Glob::new(patterns, step.workspace(), HOME.as_ref()).map_err(StepError::Failed)?,
            with_hidden: step.flag("include-hidden-files", had_hidden)?,
            met_hidden: AtomicBool::new(false),
        };
        let (lease, limits) = (step.lease(), step.limits());
        let mut capture = lease.capture(Stamps::default(), &limits)?;
        (capture.with_mtimes, capture.screen) = (false, step.screen());
        search.add_to(&mut capture)?;

        if Totals::of(&*capture.entries()).files == 0 && !capture.has_left_out() {
            let advice = if search.met_hidden.into_inner() {
                ": hidden ones need `include-hidden-files: true`"
            } else {
                ""
            };
            let message =
                format!("no files were found to upload at {}{advice}", patterns.replace('\n', ", "));
            return match if_none {
                "error" => Err(StepError::Failed(message)),
                "warn" => step.warn(&message).map(|()| None),
                _ => step.print(&message).map(|()| None),
            };
        }
        let name = match (step.flag("archive", true)?, capture.entries().as_slice()) {
            (true, _) => step.input_or("name", "artifact").to_owned(),
            (false, [only]) => only.path.display().to_string(),
            (false, _) => return Err(StepError::failed("`archive: false` takes a single file")),
        };
        check_name(&name)?;
        let if_present = match step.flag("overwrite", false)? {
            true => IfPresent::Replace,
            false if merges => IfPresent::Merge,
            false => IfPresent::Refuse,
        };
        let captured = capture.finish()?;
        step.warn_of_secrets(&captured.left_out)?;
        step.publish_artifact(&name, captured.tree, if_present).map(|()| None)
    }
}

/// A name becomes that of a folder.
pub fn check_name(name: &str) -> StepResult {
    match name.chars().find(|letter| letter.is_control() || r#"":<>|*?\/"#.contains(*letter)) {
        Some(letter) => {
            Err(StepError::failed(format!("an artifact's name cannot hold {letter:?}, as `{name}` does")))
        }
        None if [".", ".."].contains(&name) || name.len() > 255 => {
            Err(StepError::failed(format!("`{name}` cannot name an artifact's folder")))
        }
        None => Ok(()),
    }
}

struct Search<'a> {
    files: &'a Files,
    glob: Glob,
    with_hidden: bool,
    met_hidden: AtomicBool,
}

impl Search<'_> {
    fn add_to(&self, capture: &mut Capture) -> repro_cache::Result<()> {
        let is_directory = |path: &Path| self.files.metadata(path).is_ok_and(|found| found.is_dir());
        let roots: Vec<PathBuf> = self.glob.roots().into_iter().map(|root| root.path).collect();
        // As on GitHub, paths are kept from the deepest folder that holds all the roots.
        let holds_all = |folder: &&Path| {
            roots.iter().all(|root| root.starts_with(folder)) && (roots.len() > 1 || is_directory(folder))
        };
        let Some(top) = roots.first().and_then(|first| first.ancestors().find(holds_all)) else {
            return Ok(());
        };
        for root in &roots {
            self.add(capture, root, root, top, is_directory(root))?;
        }
        self.replace_stray_links(capture, top)
    }

    /// Adds what lies at `real`, as if it lay at `path`.
    fn add(
        &self,
        capture: &mut Capture,
        real: &Path,
        path: &Path,
        top: &Path,
        enter: bool,
    ) -> repro_cache::Result<()> {
        let Some(place) = existing_place(self.files, real, enter)? else { return Ok(()) };
        capture.add(&place, path.strip_prefix(top).unwrap_or(path), &|within, is_directory| {
            let path = joined(path, within);
            let (keep, descend) = self.glob.test(&path, is_directory);
            let is_hidden =
                !self.with_hidden && path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"."));
            self.met_hidden.fetch_or(is_hidden && (keep || descend), Ordering::Relaxed);
            Choice { keep: keep && !is_hidden, descend: descend && !is_hidden }
        })
    }

    /// A link to something that the job made, and that the artifact lacks, would arrive broken. So what it
    /// leads to takes its place, as on GitHub.
    fn replace_stray_links(&self, capture: &mut Capture, top: &Path) -> repro_cache::Result<()> {
        let kept: HashSet<&Path> =
            capture.entries().iter().flat_map(|entry| entry.path.ancestors()).collect();
        let kept: HashSet<PathBuf> = kept.into_iter().map(|path| joined(top, path)).collect();
        let mut strays = Vec::new();
        capture.entries().retain(|entry| {
            let Node::Link(target) = &entry.node else { return true };
            let path = top.join(&entry.path);
            let stays_within = target.is_relative()
                && super::plain_path(&path.with_file_name(target)).is_some_and(|plain| kept.contains(&plain));
            let is_stray = |real: &PathBuf| {
                !stays_within
                    && !path.starts_with(real)
                    && [HOME, "/tmp"].iter().any(|own| real.starts_with(own))
            };
            self.real_path(&path).filter(is_stray).map(|real| strays.push((path, real))).is_none()
        });
        strays.iter().try_for_each(|(path, real)| {
            self.add(capture, real, path, top, self.files.kind(real)? == Kind::Directory)
        })
    }

    /// Where `path` leads in the sandbox.
    fn real_path(&self, path: &Path) -> Option<PathBuf> {
        let found = self.files.resolve(path, OFlags::PATH).ok()?;
        std::fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd())).ok()
    }
}
