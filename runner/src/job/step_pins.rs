//! Holds a job's steps to their pins, and judges after each step whether those gave it what it asks for.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use repro_model::{Coverage, Manager, Outcome, PinRequest, RunRecord, StepPins};
use repro_recorder::Recorder;
use repro_workflow::Step;

use super::{ActionStep, Job, Purpose, Request};
use crate::pinning::{Doubt, Next, StepPinning, StepWitness, Turn};
use crate::{Error, Event, Result};

/// A request in the lock has this much of its step's name.
const MAX_NAME_BYTES: usize = 40;

/// One attempt's part in pinning the steps.
pub struct Pinning<'a> {
    cell: &'a mut StepPinning,
    pub witness: Arc<StepWitness>,
    /// What the finished turns have met. The recorder has only the current one's.
    earlier: StepPins,
    /// The first step of the current turn, and whether one of its steps has failed.
    first_step: Option<usize>,
    has_failed: bool,
    /// How many `docker` commands had been served when it began.
    served: usize,
    /// The positions of the steps that had anything to pin.
    pub installing: BTreeSet<usize>,
}

impl<'a> Pinning<'a> {
    pub fn new(cell: &'a mut StepPinning, witness: Arc<StepWitness>) -> Self {
        Self {
            cell,
            witness,
            earlier: StepPins::default(),
            first_step: None,
            has_failed: false,
            served: 0,
            installing: BTreeSet::new(),
        }
    }

    /// What the steps have met so far.
    pub fn met(&self) -> &StepPins {
        &self.earlier
    }
}

/// Why the cell's steps take the newest releases, if they do.
pub fn why_unpinned(request: &Request, purpose: Purpose) -> Option<&'static str> {
    let options = request.runner.options;
    // The lock is for the workflow's other events too, and nothing new can be had offline.
    let is_scheduled = request.cell.workflow.trigger.name == "schedule"
        && purpose != Purpose::Pin
        && !options.pins.policy.offline;
    match request.declared.pins {
        _ if request.repeat.is_some() => None,
        Some(false) => Some("repro.toml has `pins = false`"),
        Some(true) => None,
        None => is_scheduled.then_some("the event is `schedule`"),
    }
}

/// The pins that the cell starts with.
pub fn first_pins(request: &Request, purpose: Purpose) -> StepPins {
    match request.repeat {
        Some(repeat) => repeat.of.inputs.met.clone(),
        None if why_unpinned(request, purpose).is_some() => StepPins::default(),
        None => request.runner.options.pins.steps_of(request.cell.cell.id.as_str()),
    }
}

/// Says whether steps get the newest releases, or how old their pins are.
pub fn announce(request: &Request) {
    let runner = request.runner;
    if request.repeat.is_some() || runner.options.network.is_hosts {
        return;
    }
    let pins = first_pins(request, Purpose::Run);
    let today = Timestamp::now().to_zoned_datetime(TimeZone::UTC).date();
    let age = match pins.resolved.map(|day| (day, today.duration_since(day).as_hours() / 24)) {
        Some((_, ..=0)) => "from today".into(),
        Some((day, 1)) => format!("1 day old, from {day}"),
        Some((day, days)) => format!("{days} days old, from {day}"),
        None => "of unknown age".into(),
    };
    let note = match why_unpinned(request, Purpose::Run) {
        Some(why) => format!("steps install the newest releases, and no pins, because {why}"),
        None if pins.versions().is_empty() => return,
        None => format!("the pins of what steps install are {age}: `repro lock --update` takes the newest"),
    };
    runner.report(Event::Note(&note));
}

pub fn name_of(step: &Step) -> String {
    let name = step.id.as_ref().unwrap_or(&step.written_name);
    name[..name.floor_char_boundary(MAX_NAME_BYTES)].into()
}

/// Enters what the steps met in the lock.
pub fn record(
    request: &Request,
    purpose: Purpose,
    record: &RunRecord,
    met: &StepPins,
    pinning: &StepPinning,
) -> Result<()> {
    let pins = &request.runner.options.pins;
    let is_unpinned = why_unpinned(request, purpose).is_some();
    let warning = match purpose {
        _ if request.repeat.is_some() || pins.policy.locked || pinning.probed_steps().is_some() => None,
        Purpose::Pin if is_unpinned => pins.drop_steps(&record.cell)?,
        Purpose::Run | Purpose::Pin if !is_unpinned => {
            let mut coverage = Coverage::default();
            for (position, step) in request.body()?.steps.iter().enumerate() {
                match record.steps.get(position).map(|ran| ran.outcome) {
                    Some(Outcome::Success) => false,
                    Some(Outcome::Failure | Outcome::Cancelled) => coverage.failed.insert(name_of(step)),
                    Some(Outcome::Skipped) | None => coverage.skipped.insert(name_of(step)),
                };
            }
            pins.record_steps(&record.cell, met, &pinning.released(), &coverage)?
        }
        _ => None,
    };
    warning.inspect(|warning| request.runner.report(Event::Warning(warning)));
    Ok(())
}

impl ActionStep<'_, '_> {
    /// Whether what this step installs is to be the newest.
    pub fn is_unpinned(&self) -> bool {
        why_unpinned(self.job.request, self.job.purpose).is_some()
    }
}

impl Job<'_> {
    /// Whether an image's stored layer, which met these, may stand for running its command.
    pub(super) fn accepts_stored_layer(&self, met: &StepPins) -> bool {
        let must_resolve =
            self.pinning.cell.is_searching() || why_unpinned(self.request, self.purpose).is_some();
        met.is_empty()
            || !must_resolve
                && met.agrees_with(&self.pins)
                && self.request.runner.options.pins.still_holding(met.clone()) == *met
    }

    /// Gives the recorder back all that the job has met.
    pub(super) fn end_pinning(&mut self) {
        let Some(recorder) = self.recorder else { return };
        let unfinished = recorder.take_met();
        recorder.add_met(std::mem::take(&mut self.pinning.earlier));
        recorder.add_met(StepPins { requests: BTreeSet::new(), ..unfinished });
    }

    /// Call it after each of the job's steps. It fails if the cell must start again, or cannot go on.
    pub(super) fn judge_pins(
        &mut self,
        recorder: &Recorder,
        position: usize,
        has_failed: bool,
    ) -> Result<()> {
        self.pinning.first_step.get_or_insert(position);
        self.pinning.has_failed |= has_failed;
        if !self.background.is_empty() || self.detached.is_some() {
            return Ok(());
        }
        let turn = self.end_turn(recorder, position);
        let is_cancelled = self.request.runner.interrupt.is_cancelled();
        if self.request.repeat.is_some() || is_cancelled || why_unpinned(self.request, self.purpose).is_some()
        {
            return Ok(());
        }
        let doubt = self.pinning.cell.doubt(&turn);
        check_offered(recorder, &turn, doubt.as_ref())?;
        if self.request.runner.options.pins.policy.locked {
            return self.check_locked(&turn, doubt);
        }
        let next = match doubt {
            Some(doubt) => Next::StartAgain(self.pinning.cell.look_into(doubt, turn)),
            None => self.pinning.cell.advance(turn),
        };
        match next {
            Next::StartAgain(cause) => Err(Error::Unfit(self.log.masker.mask(&cause))),
            Next::GoOn(note) => {
                note.inspect(|note| self.request.runner.report(Event::Note(note)));
                Ok(())
            }
        }
    }

    fn end_turn(&mut self, recorder: &Recorder, last_step: usize) -> Turn {
        let first_step = self.pinning.first_step.take().unwrap_or(last_step);
        let step = self.request.body().ok().and_then(|body| body.steps.get(first_step));
        let name = step.map_or("post steps".into(), name_of);
        let earlier = self.pinning.earlier.clone();
        let mut met = recorder.met(&self.log.masker.screen());
        recorder.take_met();
        // dpkg's status lists what earlier steps installed too.
        met.apt.retain(|package| !earlier.apt.iter().any(|known| known.is_same_pin(package)));

        // Whatever came without being asked for by name still belongs to this step.
        let mut requests = std::mem::take(&mut met.requests);
        let asked: BTreeSet<_> = requests.iter().map(PinRequest::pin_name).collect();
        for ((manager, name), versions) in
            met.versions().into_iter().filter(|(name, _)| !asked.contains(name))
        {
            let request = PinRequest { step: String::new(), manager, name, asks: String::new(), got: None };
            let got = versions.into_iter().map(|version| Some(version).filter(|version| !version.is_empty()));
            requests.extend(got.map(|got| PinRequest { got, ..request.clone() }));
        }
        met.requests =
            requests.into_iter().map(|request| PinRequest { step: name.clone(), ..request }).collect();

        let used_docker =
            std::mem::replace(&mut self.pinning.served, self.guests.served) != self.guests.served;
        if used_docker || !met.is_empty() {
            self.pinning.installing.extend(first_step..=last_step);
        }
        self.pinning.earlier.add(met.clone());
        Turn {
            first_step,
            last_step,
            name,
            met,
            earlier,
            installed: recorder.take_installed(),
            has_failed: std::mem::take(&mut self.pinning.has_failed),
            has_gap: self.pinning.witness.end_step(),
            output: self.log.tail(),
        }
    }

    fn check_locked(&self, turn: &Turn, doubt: Option<Doubt>) -> Result<()> {
        let step = format!("step {} of {}", turn.last_step + 1, self.record.cell);
        let unpinned = turn.met.clone().beyond(&self.pins).versions();
        let (what, names): (_, Vec<String>) = match doubt {
            Some(doubt) if !doubt.news.is_empty() => ("now asks for", doubt.news.into_iter().collect()),
            _ if !unpinned.is_empty() => ("fetched", unpinned.into_keys().map(|(_, name)| name).collect()),
            Some(_) => {
                self.request.runner.report(Event::Note(&format!(
                    "{step} failed without the packages that are pinned for it: a build without --locked finds out if the pins are at fault"
                )));
                return Ok(());
            }
            None => return Ok(()),
        };
        let message = self.log.masker.mask(&format!("what {step} {what}: {}", names.join(", ")));
        Err(repro_envs::Error::NotLocked(message).into())
    }
}

/// Fails if the step went without a package because its pinned release is gone.
fn check_offered(recorder: &Recorder, turn: &Turn, doubt: Option<&Doubt>) -> Result<()> {
    for (name, is_offered) in recorder.narrowed() {
        let is_asked = || turn.met.requests.iter().any(|request| request.pin_name() == name);
        let is_needed =
            || (is_asked() || turn.has_failed && name.0 == Manager::Conda) && !turn.has_met(&name);
        if !is_offered && is_needed() && !doubt.is_some_and(|doubt| doubt.wanted.contains(&name)) {
            let (_, name) = name;
            let message = format!("the pinned release of {name} is no longer in its index, nor in the store");
            return Err(Error::Moved { message, name });
        }
    }
    Ok(())
}
