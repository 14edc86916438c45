//! Pins a cell's environment, running as little of the job as that takes.

use repro_model::{Outcome, RunId};
use repro_workflow::expr::{Context, Status};
use repro_workflow::{Step, StepBody};

use super::{Job, Purpose, Request, built_in, new_record, with_job};
use crate::actions::Role;
use crate::{Error, Event, Result};

pub fn pin(request: &Request) -> Result<()> {
    let (lease, mut record) = (request.runner.store.lease()?, new_record(request, RunId::new(0)));
    with_job(request, &lease, &mut record, Purpose::Pin, |job| job.set_up())?;
    match record.first_failure().map(|position| &record.steps[position]) {
        _ if request.runner.interrupt.is_cancelled() => Err(Error::Interrupted),
        Some(failed) => {
            let (cell, name) = (&request.cell.cell.id, &failed.name);
            let cause = failed
                .reason
                .clone()
                .unwrap_or_else(|| format!("`repro build --cell {cell}` shows its output"));
            Err(Error::Machine(format!("{cell} cannot be pinned, because its step `{name}` failed: {cause}")))
        }
        None => Ok(()),
    }
}

impl Job<'_> {
    /// Applies the actions that set a cell up: for a shell all, else up to the last step that has anything to
    /// pin. Scripts run before an action that may read what they write, and for the lock up to the last that installs.
    pub(super) fn set_up(&mut self) -> Result<()> {
        let (steps, context) = (&self.request.body()?.steps, &self.request.context);
        let all = self.purpose == Purpose::Shell;
        let role = |step: &Step| built_in(&step.body).map(|action| action.role());
        let adds_layers =
            |step: &Step| role(step) == Some(Role::Layers) && !step.condition.never_holds(context);
        let needed =
            steps.iter().rposition(|step| adds_layers(step) && reads_earlier_steps(step)).unwrap_or(0);
        let mut scripts_end = if all { needed } else { needed.max(self.installing_end(steps)) };
        let end = steps.iter().rposition(adds_layers).map_or(0, |last| last + 1).max(scripts_end);
        for (index, step) in steps[..if all { steps.len() } else { end }].iter().enumerate() {
            let applies = match role(step) {
                Some(Role::Checkout | Role::Layers) => true,
                Some(Role::Restore) => all,
                Some(Role::Other) => false,
                None => index < scripts_end && matches!(step.body, StepBody::Run { .. }),
            };
            if !applies {
                self.record.steps.push(repro_model::StepRecord::skipped(None, String::new()));
                continue;
            }
            self.step(step)?;
            // The layers after it can be pinned all the same.
            let is_optional = index >= needed && role(step).is_none();
            if let Some(failed) =
                self.record.steps.last_mut().filter(|last| is_optional && last.conclusion == Outcome::Failure)
            {
                let (name, cell) = (&failed.name, &self.record.cell);
                self.request.runner.report(Event::Warning(&format!(
                    "the step `{name}` of {cell} failed, so what later scripts install is not pinned: `repro build --cell {cell}` shows why"
                )));
                (failed.conclusion, self.state.status, scripts_end) = (Outcome::Success, Status::Success, 0);
            }
        }
        Ok(())
    }

    /// The position after the last script that looks as if it installs or downloads.
    fn installing_end(&self, steps: &[Step]) -> usize {
        let (request, pins) = (self.request, &self.request.runner.options.pins);
        let context = Context { hash_files: Some(&|_| Ok(String::new())), ..request.context.clone() };
        let may_install = |step: &Step| {
            let StepBody::Run { script, .. } = &step.body else { return false };
            let may_run =
                request.why_skipped(step).is_none() && !step.condition.never_holds(&request.context);
            may_run && script.text(&context).is_ok_and(|text| text.replace("\\\n", " ").lines().any(installs))
        };
        match steps.iter().rposition(may_install) {
            _ if self.recorder.is_none() => 0,
            Some(last) => last + 1,
            None if pins.moves_steps_of(&self.record.cell) => steps.len(),
            None => 0,
        }
    }
}

fn installs(line: &str) -> bool {
    let words: Vec<&str> = line.split(|letter: char| !letter.is_alphanumeric() && letter != '-').collect();
    let has = |wanted: &[&str]| wanted.iter().any(|word| words.contains(word));
    let has_manager = has(&["apt", "apt-get", "pip", "pip3", "pipx", "uv", "conda", "mamba", "micromamba"]);
    !line.trim_start().starts_with('#')
        && (has(&["curl", "wget"])
            || has_manager && has(&["install", "create", "update", "sync", "download"]))
}

fn reads_earlier_steps(step: &Step) -> bool {
    let StepBody::Uses { with: Some(with), .. } = &step.body else { return false };
    let files =
        ["environment-file", "condarc-file", "python-version-file", "node-version-file", "version-file"];
    with.reads("steps") || with.reads("env") || files.iter().any(|input| with.get(input).is_some())
}
