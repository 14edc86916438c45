//! The trait that each built-in action implements.

use std::path::Path;

use repro_core::StepResult;
use repro_envs::Spec;
use repro_envs::image::ImageName;

use crate::{ActionContext, ActionInputs};

/// Reads a file of the project, before anything has run.
pub type ReadProjectFile<'r> = &'r dyn Fn(&Path) -> Option<Vec<u8>>;

/// An action that repro implements itself, in place of the code that GitHub would download.
pub trait Action: Sync {
    /// Lists the inputs that the action honours, or that make no difference here. Any other input gets a warning.
    fn inputs(&self) -> &'static [&'static str];

    /// Lists the inputs that cannot be honoured and could change the step's result. Giving one fails the step.
    fn unsupported_inputs(&self) -> &'static [&'static str] {
        &[]
    }

    fn role(&self) -> Role {
        Role::Layers
    }

    /// Whether the real action also changes something on GitHub, so that a driver must leave its job there.
    fn acts_on_github(&self) -> bool {
        false
    }

    /// Adjusts the environment that the cell starts with, from the inputs that are known before any step runs.
    fn declare(&self, _inputs: &ActionInputs, _spec: &mut Spec) {}

    /// Returns the images that the step would need and the images that it would tag, or the reason why it would fail.
    fn images(&self, _inputs: &ActionInputs, _read: ReadProjectFile) -> Result<[Vec<ImageName>; 2], String> {
        Ok(Default::default())
    }

    /// Runs the step. Returns the post step, if the action has work for the end of the job.
    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>>;
}

/// Decides whether `repro lock` and `repro shell` apply an action.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Checkout,
    /// The action adds layers, which have to be pinned.
    Layers,
    /// The action restores a cache.
    Restore,
    /// The action builds images, and so counts as a script that installs.
    Images,
    Other,
}

/// A post step. Post steps run after the job's own steps, in reverse order.
pub struct Post {
    /// Unless this is set, the work runs even after a failure or a cancellation.
    pub only_after_success: bool,
    pub run: Box<dyn FnOnce(&mut ActionContext) -> StepResult>,
}
