//! `actions/upload-artifact`.

mod search;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use repro_cache::{Entry, IfPresent, Node, Stamps};

use self::search::Search;
use super::{Action, Post, Role};
use crate::github::HOME;
use crate::glob::Glob;
use crate::job::{ActionStep, StepError, StepResult};
use crate::withheld::Collector;

/// Other filesystems cannot hold these, so GitHub refuses them in names and paths.
const REFUSED: &str = r#"":<>|*?"#;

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
        let limits = step.limits();
        let collector = Collector::new(step.lease());
        let withhold = |path: &Path, content: &mut dyn std::io::Read| collector.add(path, content);
        let mut capture = step.lease().capture(Stamps::default(), &limits)?;
        capture.with_mtimes = false;
        capture.screen = step.screen();
        let is_format_1 = step.request().repeats_format_1();
        if is_format_1 {
            search.add_with_links(&mut capture)?;
        } else {
            capture.files_only = Some(&withhold);
            search.add_files(&mut capture)?;
            keep_only_contents(capture.entries());
        }
        let mut withheld = step.withheld(&collector);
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
            return match if_none {
                "error" => Err(StepError::Failed(message)),
                "warn" => step.warn(&message).map(|()| None),
                _ => step.print(&message).map(|()| None),
            };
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
            paths.iter().try_for_each(|path| check_path(path, !step.is_before((2, 3))))?;
        }
        let if_present = match step.flag("overwrite", false)? {
            true => IfPresent::Replace,
            false if merges => IfPresent::Merge,
            false => IfPresent::Refuse,
        };
        if !is_archive && !is_format_1 {
            // Such an artifact is the bare file, however deep the pattern found it.
            capture.entries().iter_mut().for_each(|entry| entry.path = name.clone().into());
            withheld.files =
                withheld.files.into_values().map(|content| (name.clone().into(), content)).collect();
        }
        let tree = capture.finish()?.tree;
        step.publish_artifact(&name, tree, withheld, if_present).map(|()| None)
    }
}

/// An artifact has no modes, and no folders but those of its files.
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

/// A name becomes that of a folder.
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
