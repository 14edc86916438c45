//! What sets a run apart that only tries some pins.

use repro_core::{Error, Result};
use repro_envs::Pins;
use repro_model::Substitute;
use repro_plan::{JobSpec, PinMode, step_names};

/// Trials store their steps here, so that they displace no result of a real build.
const SCOPE: &str = "trials";

/// A trial restores and saves no caches, since a restored environment would ignore its pins.
#[derive(Clone)]
pub struct Trial {
    pub pinning: Pinning,
    pub command: Option<TestCommand>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pinning {
    /// As in a build, where a nightly job takes the newest releases.
    Usual,
    /// Every job gets the pins, except for the requests that they do not answer.
    Following,
    /// Every job gets the pins, whatever it asks for.
    Fixed,
    /// The same, unless a build of that job would take the newest releases.
    FixedIfPinned,
}

/// The user's quicker test. It runs in the place of the step that failed, and no later step runs.
#[derive(Debug, Clone)]
pub struct TestCommand {
    pub cell: String,
    /// The step's position and name. At another commit it may have moved.
    pub position: usize,
    pub name: String,
    pub script: String,
}

impl Trial {
    pub(crate) fn apply(&self, spec: &mut JobSpec, pins: &Pins) -> Result<()> {
        spec.cache.scopes.insert(0, SCOPE.into());
        spec.cache.is_private = true;
        let own = pins.steps_of(spec.id());
        match self.pinning {
            Pinning::Usual => {}
            Pinning::FixedIfPinned if spec.pins.is_newest() => {}
            Pinning::Following => spec.pins = PinMode::Following(own),
            Pinning::Fixed | Pinning::FixedIfPinned => spec.pins = PinMode::Fixed(own),
        }
        let Some(command) = self.command.as_ref().filter(|command| command.cell == spec.id()) else {
            return Ok(());
        };
        let names = step_names(spec.steps(), &spec.context);
        let is_it =
            |position: &usize| names.get(*position).is_some_and(|names| names.contains(&command.name));
        let step =
            [command.position].into_iter().chain(0..names.len()).find(is_it).unwrap_or(command.position);
        if step >= names.len() {
            return Err(Error::input(format!(
                "a command cannot stand for `{}`, which the job lacks",
                command.name
            )));
        }
        spec.substitute = Some(Substitute { step, script: command.script.clone() });
        spec.left_out
            .extend((step + 1..names.len()).map(|later| (later, "it comes after the command".into())));
        Ok(())
    }
}
