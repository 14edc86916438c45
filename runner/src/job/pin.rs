//! Pins a cell's environment, running as little of the job as that takes.

use std::collections::{BTreeSet, HashSet};

use repro_model::{ACTION, Outcome, RunId};
use repro_workflow::expr::Status;
use repro_workflow::{Runs, Step, StepBody};

use super::step_pins::why_unpinned;
use super::{Job, Purpose, Request, new_record, with_job};
use crate::actions::{Definition, Place, Role, Served, Walk};
use crate::{Error, Event, Result};

pub fn pin(request: &Request) -> Result<()> {
    let (lease, mut record) = (request.runner.store.lease()?, new_record(request, RunId::new(0)));
    with_job(request, &lease, &mut record, Purpose::Pin, |job| {
        job.actions.first_fault().map_or_else(|| job.set_up(), Err)
    })?;
    keep_pins_of_other_runs(request);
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

/// A build under another event, or with other inputs, may have pinned more. So may an action that only a run finds.
fn keep_pins_of_other_runs(request: &Request) {
    let Ok(body) = request.body() else { return };
    let survey = |open: &[&str]| {
        let (mut actions, mut has_unread, mut steps) = (HashSet::new(), false, 0);
        let read = &mut |place: &Place| {
            if let Place::Remote { repository, git_ref, .. } = place {
                actions.insert(crate::fetch::name_of(repository, git_ref));
            }
            let definition = Definition::peek(request.runner, place).ok().flatten();
            has_unread |= definition.is_none() && matches!(place, Place::Workspace(_));
            definition
        };
        Walk { request, open, read, visit: &mut |_, _, _| steps += 1 }.over(&body.steps);
        (actions, has_unread, steps)
    };
    let (actions, has_unread, steps) = survey(&["needs", "github", "inputs", "vars"]);
    let has_others = steps > survey(&["needs"]).2;
    let stays =
        |role: &str, key: &str| has_unread || if key == ACTION { actions.contains(role) } else { has_others };
    request.runner.options.pins.keep(request.cell.cell.id.as_str(), stays);
}

/// What a step, or any within its action, may do.
#[derive(Default)]
struct Outlook {
    adds_layers: bool,
    /// What it adds may depend on what earlier scripts write.
    reads_earlier_steps: bool,
    /// It has a script, or an action that is not built in. Only a run tells whether that installs anything.
    runs_code: bool,
    needs_image: bool,
    nodes: Vec<u32>,
}

impl Job<'_> {
    pub(super) fn role_of(&self, step: &Step) -> Option<Role> {
        if let Some(Served::BuiltIn(action)) = self.request.served(step) { Some(action.role()) } else { None }
    }

    fn outlook(&self, step: &Step) -> Outlook {
        let (request, mut outlook) = (self.request, Outlook::default());
        let mut walk = Walk {
            request,
            open: &["needs"],
            read: &mut |place| Definition::peek(request.runner, place).ok()?,
            visit: &mut |inner, _, definition| {
                if self.role_of(inner) == Some(Role::Layers) {
                    outlook.adds_layers = true;
                    outlook.reads_earlier_steps |= reads_earlier_steps(inner) || reads_earlier_steps(step);
                }
                outlook.runs_code |= matches!(request.served(inner), None | Some(Served::Files(_)));
                let runs_image = matches!(definition.map(|it| &it.action.runs), Some(Runs::Docker(_)))
                    || matches!(request.served(inner), Some(Served::Image(_)));
                outlook.needs_image |= runs_image || self.role_of(inner) == Some(Role::Images);
                if let Some(Runs::Node { version, .. }) = definition.map(|definition| &definition.action.runs)
                {
                    outlook.nodes.push(*version);
                }
            },
        };
        walk.over(std::slice::from_ref(step));
        outlook
    }

    /// The lock has no outputs of other jobs, so it takes a step that adds layers if those could let it run.
    pub(super) fn is_forced(&self, step: &Step) -> bool {
        self.purpose == Purpose::Pin
            && step.condition.never_holds(&self.request.context)
            && self.outlook(step).adds_layers
    }

    /// Whether a step is among those that this job is to run.
    pub(super) fn applies(&self, step: &Step) -> bool {
        match (self.setting_up, self.role_of(step)) {
            (None, _) | (_, Some(Role::Checkout | Role::Layers)) => true,
            (_, Some(Role::Restore)) => self.purpose == Purpose::Shell,
            (_, Some(Role::Other)) => false,
            (Some(with_scripts), Some(Role::Images)) => with_scripts,
            (Some(with_scripts), None) => match self.request.served(step) {
                Some(Served::Files(_)) => with_scripts || self.outlook(step).adds_layers,
                other => with_scripts && matches!(other, None | Some(Served::Image(_))),
            },
        }
    }

    /// Applies the actions that set a cell up: for a shell all, else up to the last step that has anything to
    /// pin. Scripts run before an action that may read what they write. For the lock they run up to the last one
    /// that is not known to install nothing.
    pub(super) fn set_up(&mut self) -> Result<()> {
        let steps = &self.request.body()?.steps;
        let all = self.purpose != Purpose::Pin;
        let outlooks: Vec<Outlook> = steps.iter().map(|step| self.outlook(step)).collect();
        let end_of = |is_it: &dyn Fn(usize) -> bool| {
            (0..steps.len()).rfind(|index| is_it(*index)).map_or(0, |last| last + 1)
        };
        let needed = end_of(&|index| outlooks[index].reads_earlier_steps);
        let mut pins_steps = !all && self.recorder.is_some();
        let is_unpinned = why_unpinned(self.request, self.purpose).is_some();
        let quiet = self.known_quiet()?;
        let may_install = |index: usize| {
            outlooks[index].needs_image
                || outlooks[index].runs_code
                    && !is_unpinned
                    && !quiet.contains(&self.fingerprint(&steps[index]))
        };
        let mut scripts_end = needed.max(if pins_steps { end_of(&may_install) } else { 0 });
        let layers_end = if all { steps.len() } else { end_of(&|index| outlooks[index].adds_layers) };
        let moving = self.request.runner.options.pins.moving_in_steps_of(&self.record.cell);
        for version in outlooks.iter().flat_map(|step| &step.nodes).filter(|_| !all) {
            self.add_node(*version).map_err(|fault| fault.into_error())?;
        }
        for (index, step) in steps.iter().enumerate() {
            // An update drops a pin only once every step has had its turn without asking for it.
            if pins_steps && !is_unpinned && index == scripts_end {
                let met = self.pinning.met().versions();
                scripts_end += usize::from(moving.iter().any(|name| !met.contains_key(name)));
            }
            if index >= scripts_end.max(layers_end) {
                break;
            }
            self.setting_up = Some(index < scripts_end);
            if !self.applies(step) {
                self.record.steps.push(repro_model::StepRecord::skipped(None, String::new()));
                continue;
            }
            self.step(step)?;
            // The layers after it can be pinned all the same.
            let is_optional = index >= needed && !outlooks[index].adds_layers && self.role_of(step).is_none();
            if let Some(failed) =
                self.record.steps.last_mut().filter(|last| is_optional && last.conclusion == Outcome::Failure)
            {
                let (name, cell) = (&failed.name, &self.record.cell);
                self.request.runner.report(Event::Warning(&format!(
                    "the step `{name}` of {cell} failed, so what later scripts install is not pinned: `repro build --cell {cell}` shows why"
                )));
                failed.conclusion = Outcome::Success;
                self.state.status = Status::Success;
                scripts_end = 0;
                pins_steps = false;
            }
        }
        if all { Ok(()) } else { self.end_pin_run(quiet, &outlooks) }
    }

    /// Notes in the lock which of the last steps need not run the next time.
    fn end_pin_run(&mut self, mut quiet: BTreeSet<String>, outlooks: &[Outlook]) -> Result<()> {
        self.join_the_rest()?;
        let pins = &self.request.runner.options.pins;
        if pins.policy.locked {
            return Ok(());
        }
        quiet.extend(self.seen_quiet());
        let steps = self.request.body()?.steps.iter().enumerate().rev();
        let last = (steps.filter(|(index, _)| outlooks[*index].runs_code))
            .take_while(|(index, _)| !self.pinning.installing.contains(index))
            .map(|(_, step)| self.fingerprint(step))
            .take_while(|fingerprint| quiet.contains(fingerprint));
        let warning = pins.record_quiet_steps(&self.record.cell, &last.collect())?;
        warning.inspect(|warning| self.request.runner.report(Event::Warning(warning)));
        Ok(())
    }
}

fn reads_earlier_steps(step: &Step) -> bool {
    let StepBody::Uses { with: Some(with), .. } = &step.body else { return false };
    let files =
        ["environment-file", "condarc-file", "python-version-file", "node-version-file", "version-file"];
    with.reads("steps") || with.reads("env") || files.iter().any(|input| with.get(input).is_some())
}
