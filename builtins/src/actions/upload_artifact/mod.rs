//! `actions/upload-artifact`.

mod search;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use repro_cache::{Entry, IfPresent, Node, Stamps};
use repro_core::{Glob, HOME, StepError, StepResult};
use repro_sandbox::Access;

use self::search::Search;
use crate::{Action, ActionContext, Collector, Post, Role};

/// GitHub refuses these characters in names and paths, because some filesystems cannot hold them.
const REFUSED: &str = r#"":<>|*?"#;

pub struct UploadArtifact;

impl Action for UploadArtifact {
    fn inputs(&self) -> &'static [&'static str] {
        // The last two inputs concern the zip file, which repro does not make.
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

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let patterns = step.input("path");
        let if_none = step.input_or("if-no-files-found", "warn");
        if patterns.is_empty() {
            return Err(StepError::failed("the input `path` is required"));
        }
        if !["warn", "error", "ignore"].contains(&if_none) {
            return Err(StepError::failed(format!(
                "`if-no-files-found` must be warn, error or ignore, not `{if_none}`"
            )));
        }
        // The action's `master` branch has not moved since before v4.
        let is_master = step.git_ref() == "master";
        let merges = is_master || step.is_before((4, 0));
        let had_hidden = is_master || step.is_before((3, 2)) || !merges && step.is_before((4, 4));
        let search = Search {
            files: step.files(),
            glob: Glob::new(patterns, step.workspace(), HOME.as_ref()).map_err(StepError::Failed)?,
            with_hidden: step.flag("include-hidden-files", had_hidden)?,
            met_hidden: AtomicBool::new(false),
        };
        let limits = step.limits;
        let collector = Collector::new(step.lease);
        let withhold = |path: &Path, content: &mut dyn std::io::Read| collector.add(path, content);
        let mut capture = step.lease.capture(Stamps::default(), &limits)?;
        capture.with_mtimes = false;
        capture.screen = step.job.screen();
        let is_format_1 = step.settings.is_format_1;
        if is_format_1 {
            search.add_with_links(&mut capture)?;
        } else {
            capture.files_only = Some(&withhold);
            search.add_files(&mut capture)?;
            step.job.check_access(Access::Read, &search.paths_of(capture.entries()))?;
            keep_only_contents(capture.entries());
        }
        let mut withheld = step.job.withheld(&collector);
        let has_left_out = capture.has_left_out();
        let stored = capture.entries().iter().filter(|entry| !entry.node.is_directory());
        let paths: Vec<&Path> =
            stored.map(|entry| &*entry.path).chain(withheld.files.keys().map(AsRef::as_ref)).collect();

        if paths.is_empty() && !has_left_out {
            let advice = if search.met_hidden.into_inner() {
                ": hidden ones need `include-hidden-files: true`"
            } else {
                ""
            };
            let message =
                format!("no files were found to upload at {}{advice}", patterns.replace('\n', ", "));
            match if_none {
                "error" => return Err(StepError::Failed(message)),
                "warn" => step.warn(&message)?,
                _ => step.print(&message)?,
            }
            return Ok(None);
        }
        let is_archive = step.flag("archive", true)?;
        let name = match (is_archive, paths.as_slice()) {
            (true, _) => step.input_or("name", "artifact").to_owned(),
            (false, [only]) => only.file_name().unwrap_or_default().display().to_string(),
            (false, _) => return Err(StepError::failed("`archive: false` takes a single file")),
        };
        check_name(&name)?;
        // v1 is a part of the runner, and checks only the name.
        if is_archive && !is_format_1 && !step.is_before((2, 0)) {
            for path in &paths {
                check_path(path, !step.is_before((2, 3)))?;
            }
        }
        let if_present = match step.flag("overwrite", false)? {
            true => IfPresent::Replace,
            false if merges => IfPresent::Merge,
            false => IfPresent::Refuse,
        };
        if !is_archive && !is_format_1 {
            // Such an artifact is the bare file, however deep the pattern found it.
            for entry in capture.entries() {
                entry.path = name.clone().into();
            }
            withheld.files =
                withheld.files.into_values().map(|content| (name.clone().into(), content)).collect();
        }
        let tree = capture.finish()?.tree;
        step.publish_artifact(&name, tree, withheld, if_present)?;
        Ok(None)
    }
}

/// Drops folders and resets modes, because an artifact on GitHub keeps only the paths and contents of files.
pub fn keep_only_contents(entries: &mut Vec<Entry>) {
    entries.retain(|entry| !entry.node.is_directory());
    for entry in entries {
        if let Node::File { mode, .. } = &mut entry.node {
            *mode = 0o644;
        }
    }
}

fn check_path(path: &Path, refuses_line_breaks: bool) -> StepResult {
    let is_refused =
        |letter: &char| REFUSED.contains(*letter) || refuses_line_breaks && "\r\n".contains(*letter);
    match path.as_os_str().as_bytes().iter().map(|byte| char::from(*byte)).find(is_refused) {
        Some(letter) => Err(StepError::failed(format!(
            "a path in an artifact cannot hold {letter:?}, as `{}` does: rename it, or upload a tar file",
            path.display()
        ))),
        None => Ok(()),
    }
}

/// Checks an artifact's name, which must also be usable as the name of a folder.
pub fn check_name(name: &str) -> StepResult {
    match name
        .chars()
        .find(|letter| letter.is_control() || REFUSED.contains(*letter) || r"\/".contains(*letter))
    {
        Some(letter) => {
            Err(StepError::failed(format!("an artifact's name cannot hold {letter:?}, as `{name}` does")))
        }
        None if [".", ".."].contains(&name) || name.len() > 255 => {
            Err(StepError::failed(format!("`{name}` cannot name an artifact's folder")))
        }
        None => Ok(()),
    }
}
