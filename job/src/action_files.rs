//! Brings the files of actions into the sandbox.

use std::path::{Path, PathBuf};

use repro_builtins::ActionLocation;
use repro_cache::Tree;
use repro_core::{ACTIONS, Error, Result, StepResult, write_tree};
use repro_plan::fetch::name_of;
use repro_sandbox::Files;

use crate::context::JobContext;
use crate::handler::StepContext;
use crate::keep::afresh;

/// A record has the project's files under this name where they serve as actions.
const PROJECT: &str = ".";
/// The name of the files of the repository that the workflow is in.
const HOME_OF_WORKFLOW: &str = "$";
/// The name of the project's files where they serve as the context of an image.
const CONTEXT: &str = "context";

/// Writes the files of the repository that an action is in, unless they are there. Returns their folder.
pub fn lay_out(
    job: JobContext,
    files: &Files,
    location: &ActionLocation,
    step: &mut StepContext,
) -> StepResult<PathBuf> {
    let home = job.spec.home.as_ref().map(|(repository, git_ref)| (&**repository, &**git_ref));
    let (name, remote) = match location {
        ActionLocation::Workspace(_) => return Ok(step.state.workspace().into()),
        ActionLocation::Replaced(_) => (PROJECT.into(), None),
        ActionLocation::Beside(_) => (HOME_OF_WORKFLOW.into(), home),
        ActionLocation::Remote { repository, git_ref, .. } => {
            (name_of(repository, git_ref), Some((&**repository, &**git_ref)))
        }
    };
    let own =
        if name == PROJECT { "_project".into() } else { name.replace('@', "/").replace('$', "_workflow") };
    let folder = Path::new(ACTIONS).join(own);
    if !step.consumed.actions.contains_key(&name) {
        let pin = job.inputs.action(&name, remote, step.log.masker.screen(), step.limits)?;
        if let Some(kept) = job.kept.filter(|_| remote.is_some()) {
            let earlier = kept.state().ledger.actions.insert(name.clone(), pin.digest);
            if earlier.is_some_and(|earlier| earlier != pin.digest) {
                return Err(Error::StartAgain(afresh(&format!("{name} has other files"))).into());
            }
        }
        write_tree(job.lease, &job.lease.store().read_tree(pin.digest)?, files, &folder, &step.limits)?;
        step.consumed.actions.insert(name, pin);
    }
    Ok(folder)
}

/// The project's files, whatever steps have done to their checkout.
pub fn build_context(job: JobContext, step: &mut StepContext) -> Result<Tree> {
    let pin = match step.consumed.actions.get(CONTEXT) {
        Some(known) => known.clone(),
        None => job.inputs.action(CONTEXT, None, step.log.masker.screen(), step.limits)?,
    };
    let tree = job.lease.store().read_tree(pin.digest)?;
    step.consumed.actions.insert(CONTEXT.into(), pin);
    Ok(tree)
}
