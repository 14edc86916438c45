//! `geekyeggo/delete-artifact`. Later steps and jobs of the build must not find what it deletes.

use repro_core::StepResult;

use super::download_artifact::matching;
use crate::{Action, ActionContext, Post, Role};

pub struct DeleteArtifact;

impl Action for DeleteArtifact {
    fn inputs(&self) -> &'static [&'static str] {
        &["name", "useglob", "failonerror", "token"]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn acts_on_github(&self) -> bool {
        true
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        for name in step.input_lines("name") {
            let mut artifacts = step.job.artifacts(None)?;
            if step.flag("useglob", true)? {
                artifacts = matching(artifacts, name)?;
            } else {
                artifacts.retain(|artifact| artifact.name == name);
            }
            for artifact in artifacts {
                step.job.delete_artifact(&artifact)?;
                step.print(&format!("Artifact `{}` is deleted", artifact.name))?;
            }
        }
        Ok(None)
    }
}
