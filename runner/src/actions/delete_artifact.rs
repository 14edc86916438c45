//! `geekyeggo/delete-artifact`. Later steps and jobs of the build must not find what it deletes.

use super::download_artifact::matching;
use super::{Action, Post, Role};
use crate::job::{ActionStep, StepResult};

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

    fn run(&self, step: &mut ActionStep) -> StepResult<Option<Post>> {
        for name in step.input("name").lines().map(str::trim).filter(|name| !name.is_empty()) {
            let mut artifacts = step.artifacts(None)?;
            if step.flag("useglob", true)? {
                artifacts = matching(artifacts, name)?;
            } else {
                artifacts.retain(|artifact| artifact.name == name);
            }
            for artifact in artifacts {
                step.delete_artifact(&artifact)?;
                step.print(&format!("Artifact `{}` is deleted", artifact.name))?;
            }
        }
        Ok(None)
    }
}
