//! Keeps the pins of a cell's steps true to what those steps ask for.
//!
//! `observer` watches a step, and `requested` reads its requests from what that saw. `search` decides which pins move when
//! a request is not one that the lock has. They judge a *turn*: one step, or all the steps during which one ran in the
//! background.

pub mod holds;
mod observer;
mod requested;
mod search;

use std::collections::BTreeSet;
use std::sync::Arc;

use repro_core::{Error, Log, Result};
use repro_model::{Manager, PinRequest, StepPins};
use repro_plan::PinMode;
use repro_recorder::Recorder;
use repro_workflow::Step;

pub use self::observer::StepObserver;
pub use self::search::PinSearch;
use self::search::{Doubt, Next, Turn};
use crate::context::JobContext;

/// A request in the lock has this much of its step's name.
const MAX_NAME_BYTES: usize = 40;

/// One attempt's part in pinning the steps.
pub struct Pinning<'a> {
    job: JobContext<'a>,
    /// The search outlives the attempt.
    search: &'a mut PinSearch,
    pub observer: Arc<StepObserver>,
    /// The pins that this attempt's steps are held to.
    pub pins: StepPins,
    /// What the finished turns have met. The recorder has only the current one's.
    earlier: StepPins,
    /// The first step of the current turn, and whether one of its steps has failed.
    first_step: Option<usize>,
    has_failed: bool,
    /// How many times steps had run `docker` when the turn began.
    docker_calls: usize,
    /// The positions of the steps that had anything to pin.
    pub installing: BTreeSet<usize>,
}

/// What the lock calls the step.
pub fn name_in_lock(step: &Step) -> String {
    let name = step.id.as_ref().unwrap_or(&step.written_name);
    name[..name.floor_char_boundary(MAX_NAME_BYTES)].into()
}

impl<'a> Pinning<'a> {
    pub fn new(job: JobContext<'a>, search: &'a mut PinSearch, observer: Arc<StepObserver>) -> Self {
        Self {
            job,
            pins: search.pins(),
            search,
            observer,
            earlier: StepPins::default(),
            first_step: None,
            has_failed: false,
            docker_calls: 0,
            installing: BTreeSet::new(),
        }
    }

    /// What the steps have met so far.
    pub fn met(&self) -> &StepPins {
        &self.earlier
    }

    /// Whether an image's stored layer, which met these, may stand for running its command.
    pub fn accepts_stored_layer(&self, met: &StepPins) -> bool {
        let must_resolve = self.search.is_searching() || self.job.spec.pins.is_newest();
        met.is_empty()
            || !must_resolve
                && met.agrees_with(&self.pins)
                && self.job.host.pins.still_holding(met.clone()) == *met
    }

    /// Gives the recorder back all that the job has met.
    pub fn finish(&mut self) {
        let Some(recorder) = self.job.recorder else { return };
        let unfinished = recorder.take_used_pins();
        recorder.add_used_pins(std::mem::take(&mut self.earlier));
        recorder.add_used_pins(StepPins { requests: BTreeSet::new(), ..unfinished });
    }

    /// Makes the step that has just ended a part of the current turn.
    pub fn note_step(&mut self, position: usize, has_failed: bool) {
        self.first_step.get_or_insert(position);
        self.has_failed |= has_failed;
    }

    /// Ends the turn with the step at this position. This fails if the cell must start again, or cannot go on.
    pub fn judge(
        &mut self,
        recorder: &Recorder,
        position: usize,
        docker_calls: usize,
        log: &Log,
    ) -> Result<()> {
        let JobContext { host, spec, .. } = self.job;
        let turn = self.end_turn(recorder, position, docker_calls, log);
        if !matches!(spec.pins, PinMode::Following(_)) || host.interrupt.is_cancelled() {
            return Ok(());
        }
        let doubt = self.search.doubt(&turn);
        check_offered(recorder, &turn, doubt.as_ref())?;
        if host.pins.policy.locked {
            return self.check_locked(&turn, doubt, log);
        }
        let next = match doubt {
            Some(doubt) => Next::StartAgain(self.search.look_into(doubt, turn)),
            None => self.search.advance(turn),
        };
        match next {
            Next::StartAgain(cause) => return Err(Error::StartAgain(log.masker.mask(&cause))),
            Next::GoOn(Some(note)) => host.note(&note),
            Next::GoOn(None) => {}
        }
        Ok(())
    }

    fn end_turn(&mut self, recorder: &Recorder, last_step: usize, docker_calls: usize, log: &Log) -> Turn {
        let first_step = self.first_step.take().unwrap_or(last_step);
        let step = self.job.spec.steps().get(first_step);
        let name = step.map_or("post steps".into(), name_in_lock);
        let earlier = self.earlier.clone();
        let mut met = recorder.met(&log.masker.screen());
        recorder.take_used_pins();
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

        let used_docker = std::mem::replace(&mut self.docker_calls, docker_calls) != docker_calls;
        if used_docker || !met.is_empty() {
            self.installing.extend(first_step..=last_step);
        }
        self.earlier.add(met.clone());
        Turn {
            first_step,
            last_step,
            name,
            met,
            earlier,
            installed: recorder.take_installed(),
            has_failed: std::mem::take(&mut self.has_failed),
            has_gap: self.observer.end_step(),
            output: log.tail(),
        }
    }

    fn check_locked(&self, turn: &Turn, doubt: Option<Doubt>, log: &Log) -> Result<()> {
        let step = format!("step {} of {}", turn.last_step + 1, self.job.spec.id());
        let unpinned = turn.met.clone().beyond(&self.pins).versions();
        let (what, names): (_, Vec<String>) = match doubt {
            Some(doubt) if !doubt.news.is_empty() => ("now asks for", doubt.news.into_iter().collect()),
            _ if !unpinned.is_empty() => ("fetched", unpinned.into_keys().map(|(_, name)| name).collect()),
            Some(_) => {
                self.job.host.note(&format!(
                    "{step} failed without the packages that are pinned for it: a build without --locked finds out if the pins are at fault"));
                return Ok(());
            }
            None => return Ok(()),
        };
        let message = log.masker.mask(&format!("what {step} {what}: {}", names.join(", ")));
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
