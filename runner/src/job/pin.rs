//! Pins a cell's environment, running as little of the job as that takes.

use std::collections::HashSet;

use repro_model::{ACTION, Outcome, RunId};
use repro_workflow::expr::Status;
use repro_workflow::{Runs, Step, StepBody};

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
    /// A script looks as if it installs or downloads, or a step needs an image.
    installs: bool,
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
            visit: &mut |inner, context, definition| {
                if self.role_of(inner) == Some(Role::Layers) {
                    outlook.adds_layers = true;
                    outlook.reads_earlier_steps |= reads_earlier_steps(inner) || reads_earlier_steps(step);
                }
                if let StepBody::Run { script, .. } = &inner.body {
                    outlook.installs |= script
                        .text(context)
                        .is_ok_and(|text| text.replace("\\\n", " ").lines().any(installs));
                }
                let runs_image = matches!(definition.map(|it| &it.action.runs), Some(Runs::Docker(_)))
                    || matches!(request.served(inner), Some(Served::Image(_)));
                outlook.installs |= runs_image || self.role_of(inner) == Some(Role::Images);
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
    /// pin. Scripts run before an action that may read what they write, and for the lock up to the last that installs.
    pub(super) fn set_up(&mut self) -> Result<()> {
        let (steps, all) = (&self.request.body()?.steps, self.purpose != Purpose::Pin);
        let mut outlooks: Vec<Outlook> = steps.iter().map(|step| self.outlook(step)).collect();
        for (index, step) in steps.iter().enumerate() {
            if let repro_workflow::StepBody::Wait(awaited) = &step.body {
                outlooks[index].installs = awaited.iter().any(|position| outlooks[*position].installs);
            }
        }
        let end_of =
            |is_it: fn(&Outlook) -> bool| outlooks.iter().rposition(is_it).map_or(0, |last| last + 1);
        let needed = end_of(|step| step.reads_earlier_steps);
        let mut scripts_end = needed.max(match end_of(|step| step.installs) {
            _ if all || self.recorder.is_none() => 0,
            0 if self.request.runner.options.pins.moves_steps_of(&self.record.cell) => steps.len(),
            end => end,
        });
        let end = if all { steps.len() } else { end_of(|step| step.adds_layers).max(scripts_end) };
        for version in outlooks.iter().flat_map(|step| &step.nodes).filter(|_| !all) {
            self.add_node(*version).map_err(|fault| fault.into_error())?;
        }
        for (index, step) in steps[..end].iter().enumerate() {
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
                (failed.conclusion, self.state.status, scripts_end) = (Outcome::Success, Status::Success, 0);
            }
        }
        Ok(())
    }
}

fn installs(line: &str) -> bool {
    let words: Vec<&str> = line.split(|letter: char| !letter.is_alphanumeric() && letter != '-').collect();
    let has = |wanted: &[&str]| wanted.iter().any(|word| words.contains(word));
    let has_manager = has(&["apt", "apt-get", "pip", "pip3", "pipx", "uv", "conda", "mamba", "micromamba"]);
    !line.trim_start().starts_with('#')
        && (has(&["curl", "wget"])
            || has(&["docker"]) && has(&["build", "run"])
            || has_manager && has(&["install", "create", "update", "sync", "download"]))
}

fn reads_earlier_steps(step: &Step) -> bool {
    let StepBody::Uses { with: Some(with), .. } = &step.body else { return false };
    let files =
        ["environment-file", "condarc-file", "python-version-file", "node-version-file", "version-file"];
    with.reads("steps") || with.reads("env") || files.iter().any(|input| with.get(input).is_some())
}
