//! `actions/upload-artifact/merge`.

use std::os::unix::ffi::OsStrExt;

use repro_cache::{Entry, IfPresent, Tree};

use super::download_artifact::matching;
use super::upload_artifact::check_name;
use super::{Action, Post, Role};
use crate::job::{ActionStep, StepError, StepResult};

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

    fn run(&self, step: &mut ActionStep) -> StepResult<Option<Post>> {
        let (name, pattern) = (step.input_or("name", "merged-artifacts"), step.input_or("pattern", "*"));
        check_name(name)?;
        let chosen = matching(step.artifacts(None)?, pattern)?;
        if chosen.is_empty() {
            return Err(StepError::failed(format!("no artifact of this build matches `{pattern}`")));
        }
        let mut merged = Tree::default();
        for artifact in &chosen {
            let tree = step.open_artifact(artifact)?;
            let is_apart = step.flag("separate-directories", false)?;
            merged =
                merged.overlaid(if is_apart { tree.moved_into(artifact.name.as_ref())? } else { tree })?;
        }
        if !step.flag("include-hidden-files", step.is_before((4, 4)))? {
            let is_shown = |entry: &&Entry| !entry.path.iter().any(|name| name.as_bytes().starts_with(b"."));
            merged = Tree::new(merged.entries().iter().filter(is_shown).cloned().collect())?;
        }
        step.publish_artifact(name, step.lease().add_tree(&merged)?, IfPresent::Refuse)?;
        if step.flag("delete-merged", false)? {
            chosen.iter().try_for_each(|artifact| step.delete_artifact(artifact))?;
        }
        Ok(None)
    }
}
