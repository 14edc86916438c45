//! JavaScript actions, and the Node that runs them.

use repro_envs::CondaSpec;
use repro_sandbox::Command;

use super::effects::Effects;
use super::staged::Stage;
use super::{ActionStep, Inputs, Job, StepError, StepResult};

/// GitHub's runner has no older one, and gives this to the actions that ask for less.
const OLDEST_NODE: u32 = 20;

impl Job<'_> {
    /// Returns the program.
    pub(super) fn add_node(&mut self, version: u32) -> StepResult<String> {
        let version = if self.request.repeats_format_1() { version } else { version.max(OLDEST_NODE) };
        let role = format!("node{version}");
        let prefix = format!("/opt/repro/{role}");
        if !self.environment.has_role(&role) {
            let (spec, limits) =
                (CondaSpec::tool(&prefix, [format!("nodejs={version}").as_str()]), self.limits);
            ActionStep::new(self, &Inputs::default(), &mut Effects::default(), limits)
                .add_layers(&[], |environment| environment.add_conda(&role, spec))?;
        }
        Ok(format!("{prefix}/bin/node"))
    }

    pub(super) fn javascript(&mut self, version: u32, main: &str, stage: Stage) -> StepResult<Command> {
        let (node, script) =
            (self.add_node(version)?, stage.loaded.folder.join(stage.script.unwrap_or(main)));
        if self.machine.sandbox.files().metadata(&script).is_err() {
            return Err(StepError::failed(format!(
                "the action's script {} does not exist",
                script.display()
            )));
        }
        let mut all = self.offer_toolkit();
        all.extend(self.state.variables(&stage.env).into_iter().chain(stage.own));
        let command =
            self.command(vec![node, script.display().to_string()], self.state.workspace(), &stage.env);
        Ok(Command { env: all.into_iter().collect(), ..command })
    }
}
