//! `actions/upload-artifact/merge`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use repro_cache::{IfPresent, Tree};
use repro_core::{StepError, StepResult};

use super::download_artifact::matching;
use super::upload_artifact::{check_name, keep_only_contents};
use crate::{Action, ActionContext, Post, Role, Withheld};

pub struct MergeArtifacts;

impl Action for MergeArtifacts {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "name",
            "pattern",
            "separate-directories",
            "delete-merged",
            "retention-days",
            "include-hidden-files",
            "compression-level",
        ]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let name = step.input_or("name", "merged-artifacts");
        let pattern = step.input_or("pattern", "*");
        check_name(name)?;
        let chosen = matching(step.job.artifacts(None)?, pattern)?;
        if chosen.is_empty() {
            return Err(StepError::failed(format!("no artifact of this build matches `{pattern}`")));
        }
        let mut merged = Tree::default();
        let mut withheld = Withheld::default();
        for artifact in &chosen {
            let (mut tree, mut its_withheld) = step.job.open_artifact(artifact)?;
            if step.flag("separate-directories", false)? {
                tree = tree.moved_into(artifact.name.as_ref())?;
                its_withheld = its_withheld.moved_into(artifact.name.as_ref());
            }
            withheld.overlay(&tree, its_withheld);
            merged = merged.overlaid(tree)?;
        }
        let mut entries = merged.entries().to_vec();
        if !step.flag("include-hidden-files", step.is_before((4, 4)))? {
            let is_shown = |path: &Path| !path.iter().any(|name| name.as_bytes().starts_with(b"."));
            entries.retain(|entry| is_shown(&entry.path));
            withheld.files.retain(|path, _| is_shown(path));
        }
        if !step.settings.is_format_1 {
            keep_only_contents(&mut entries);
        }
        let tree = step.lease.add_tree(&Tree::with_parents(entries)?)?;
        step.publish_artifact(name, tree, withheld, IfPresent::Refuse)?;
        if step.flag("delete-merged", false)? {
            for artifact in &chosen {
                step.job.delete_artifact(artifact)?;
            }
        }
        Ok(None)
    }
}
