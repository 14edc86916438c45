//! Runs trials: several at once, each as often as the user asks, and none that the journal has.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use repro_cache::{Lease, RunQuery, Store};
use repro_core::{Error, Event, Interrupt, Reporter, Result};
use repro_envs::{Pins, Progress};
use repro_git::Project;
use repro_job::{InstallPool, PoolAccess};
use repro_model::{Digest, RunId, RunRecord};

use super::journal::Journal;
use super::mix::Mix;
use super::subject::{RecordedTrial, Subject, run_planned};
use super::verdict::{Failure, Verdict, judge};
use crate::graph::STACK_BYTES;
use crate::recorded::Recorded;
use crate::runner::{Options, Runner};
use crate::trial::{Pinning, TestCommand, Trial};

/// What a search tells its user as it goes.
pub enum News<'n> {
    /// A new part of the search begins.
    Stage(&'n str),
    /// A trial has ended. `is_earlier` says that a search which was stopped had made that run.
    Tried { label: &'n str, verdict: &'n Verdict, run: Option<&'n RunRecord>, is_earlier: bool },
}

/// What every trial of a search is given.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub store: &'a Store,
    /// `jobs` is how many trials run at a time.
    pub options: &'a Options,
    pub interrupt: &'a Interrupt,
    pub project: &'a Project,
    /// It gets the trials' warnings and progress, and none of their output.
    pub reporter: &'a dyn Reporter,
    pub tell: &'a (dyn Fn(News) + Sync),
    /// A mix is green only if it passes this many times.
    pub repeat: usize,
}

pub struct Request<'r> {
    pub label: String,
    pub subject: Subject<'r>,
    pub mix: Mix,
    pub pinning: Pinning,
    /// Whether its install steps may have a head start.
    pub may_be_quick: bool,
}

#[derive(Clone)]
pub struct Tried {
    pub verdict: Verdict,
    pub run: Option<RunRecord>,
}

pub struct Trials<'a> {
    pub setting: Setting<'a>,
    pub lease: &'a Lease<'a>,
    pub journal: Journal,
    pub command: Option<TestCommand>,
    /// The failure that counts as red. Without one, any does.
    pub expected: Option<Failure>,
    pool: InstallPool,
    /// It is cleared once a head start has led to another verdict than a run without one.
    may_be_quick: AtomicBool,
    made: AtomicUsize,
    /// The runs and the warnings that the user has been told of.
    told: Mutex<HashSet<String>>,
}

/// Whether the error lies in the pins or the sources that were tried, rather than in this machine or its network.
fn is_of_trial(error: &Error) -> bool {
    use repro_envs::Error as Env;
    match error {
        Error::Environment(Env::Download { cause, .. } | Env::Image { cause, .. }) => !cause.is_transient(),
        Error::Environment(Env::Offline(_) | Env::Undated(_) | Env::InvalidMirror(_)) => false,
        Error::Environment(_) | Error::Moved { .. } | Error::Workflow(..) | Error::Input { .. } => true,
        _ => false,
    }
}

impl<'a> Trials<'a> {
    pub fn new(setting: Setting<'a>, lease: &'a Lease<'a>, journal: Journal) -> Self {
        Self {
            setting,
            lease,
            journal,
            command: None,
            expected: None,
            pool: InstallPool::default(),
            may_be_quick: AtomicBool::new(true),
            made: AtomicUsize::new(0),
            told: Mutex::default(),
        }
    }

    /// How many runs have been made.
    pub fn made(&self) -> usize {
        self.made.load(Ordering::Relaxed)
    }

    /// Gives no later trial a head start. Returns whether any could have one until now.
    pub fn end_head_starts(&self) -> bool {
        self.may_be_quick.swap(false, Ordering::Relaxed)
    }

    pub fn stage(&self, text: &str) {
        (self.setting.tell)(News::Stage(text));
    }

    pub fn load(&self, tried: &Tried) -> Result<Recorded> {
        Recorded::load(self.lease, tried.run.clone().expect("a green or red trial has a run"))
    }

    fn is_untold(&self, what: &str) -> bool {
        self.told.lock().unwrap_or_else(PoisonError::into_inner).insert(what.into())
    }

    pub fn run_one(&self, request: Request) -> Result<Tried> {
        Ok(self.run(&[request])?.remove(0))
    }

    pub fn run(&self, requests: &[Request]) -> Result<Vec<Tried>> {
        let mut all = Vec::new();
        for batch in requests.chunks(self.setting.options.jobs) {
            let ended = std::thread::scope(|scope| {
                let start = |request| {
                    let is_alone = batch.len() == 1;
                    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
                    thread.spawn_scoped(scope, move || self.repeatedly(request, is_alone))
                };
                let threads: Vec<_> = batch.iter().map(start).collect();
                let join = |thread: std::io::Result<std::thread::ScopedJoinHandle<_>>| {
                    thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                };
                threads.into_iter().map(join).collect::<Vec<Result<Tried>>>()
            });
            all.extend(ended.into_iter().collect::<Result<Vec<_>>>()?);
        }
        Ok(all)
    }

    fn repeatedly(&self, request: &Request, is_alone: bool) -> Result<Tried> {
        let mut number = 0;
        loop {
            let is_quick = request.may_be_quick && self.may_be_quick.load(Ordering::Relaxed);
            let mut tried = self.once(request, number, is_quick, is_alone)?;
            // Unless a solver says why, the head start itself may have broken a step.
            if matches!(tried.verdict, Verdict::Untestable { complaint: None, .. })
                && tried.run.as_ref().is_some_and(had_head_start)
            {
                tried = self.once(request, number, false, is_alone)?;
                if !matches!(tried.verdict, Verdict::Untestable { .. }) {
                    self.end_head_starts();
                }
            }
            number += 1;
            if tried.verdict != Verdict::Green || number == self.setting.repeat {
                return Ok(tried);
            }
        }
    }

    /// Identifies the repetition of a request that has this number.
    fn key(&self, Request { subject, mix, pinning, .. }: &Request, number: usize, is_quick: bool) -> Digest {
        let what = (subject.identity(), &mix.policy, pinning, &self.command, number, is_quick);
        Digest::of(format!("{what:?} {}", mix.lock.render()))
    }

    /// Lets a run that was made for another request stand for this one, however often it is to be repeated.
    pub fn assume(&self, request: &Request, run: &RunRecord) {
        for number in 0..self.setting.repeat {
            self.journal.assume(self.key(request, number, false), &run.id);
        }
    }

    /// Tells of a trial that could not start.
    pub fn pass_over(&self, label: &str, why: &str) -> Tried {
        let verdict = Verdict::Untestable { why: why.into(), complaint: None };
        (self.setting.tell)(News::Tried { label, verdict: &verdict, run: None, is_earlier: false });
        Tried { verdict, run: None }
    }

    fn stored_run(&self, id: &RunId) -> Result<Option<RunRecord>> {
        Ok(self.setting.store.runs(RunQuery { project: None, id_prefix: id.as_str(), limit: 1 })?.pop())
    }

    fn once(&self, request: &Request, number: usize, is_quick: bool, is_alone: bool) -> Result<Tried> {
        let label = &request.label;
        let key = |is_quick| self.key(request, number, is_quick);
        let known = self.journal.find(key(false)).or_else(|| self.journal.find(key(is_quick)));
        let known = known.map(|id| self.stored_run(&id)).transpose()?.flatten();
        let is_earlier = known.is_some();
        let ran = match known {
            Some(run) => Ok(run),
            None => self.perform(request, is_quick, is_alone)?,
        };
        let tried = match ran {
            Ok(run) => {
                // A run without a verdict stays out of the journal, so that the next search makes it again.
                let verdict = judge(self.lease, &run, self.expected.as_ref())?;
                if !is_earlier {
                    self.journal.add(key(had_head_start(&run)), &run.id)?;
                }
                Tried { verdict, run: Some(run) }
            }
            Err(why) => return Ok(self.pass_over(label, &why)),
        };
        if tried.run.as_ref().is_some_and(|run| self.is_untold(run.id.as_str())) {
            (self.setting.tell)(News::Tried {
                label,
                verdict: &tried.verdict,
                run: tried.run.as_ref(),
                is_earlier,
            });
        }
        Ok(tried)
    }

    /// Runs the cell. The inner error says why it did not start.
    fn perform(
        &self,
        request: &Request,
        is_quick: bool,
        is_alone: bool,
    ) -> Result<Result<RunRecord, String>> {
        let Setting { store, options, interrupt, project, .. } = self.setting;
        if interrupt.is_cancelled() {
            return Err(Error::Interrupted);
        }
        let Mix { lock, policy } = &request.mix;
        let policy = repro_envs::Policy { offline: options.pins.policy.offline, ..policy.clone() };
        let trial = Trial { pinning: request.pinning, command: self.command.clone() };
        let options = &Options {
            trial: Some(trial.clone()),
            jobs: 1,
            ..options.with_pins(Pins::in_memory(lock.clone(), policy)?)
        };
        let reporter =
            &Quiet { trials: self, label: is_alone.then_some(&request.label), last_run: Mutex::default() };
        let ended = match request.subject {
            Subject::Planned(plan, cell) => {
                run_planned(Runner { plan, store, options, reporter, interrupt }, cell)
            }
            Subject::Recorded(of) => {
                let pool = PoolAccess { pool: &self.pool, may_draw: is_quick };
                RecordedTrial { of, project, trial: &trial, pool }
                    .run(options.host(store, reporter, interrupt))
            }
        };
        self.setting.reporter.report(Event::TaskEnded);
        if interrupt.is_cancelled() {
            return Err(Error::Interrupted);
        }
        let last_run = reporter.last_run.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.made.fetch_add(last_run.is_some().into(), Ordering::Relaxed);
        match ended {
            Ok(run) => Ok(Ok(run)),
            Err(error) if is_of_trial(&error) => {
                let run = last_run.map(|id| self.stored_run(&id)).transpose()?.flatten();
                Ok(run.filter(|run| run.error.is_some()).ok_or_else(|| error.to_string()))
            }
            Err(error) => Err(error),
        }
    }
}

/// A trial is recorded, so only a head start keeps one that has ended from being replayed.
fn had_head_start(run: &RunRecord) -> bool {
    !run.is_replayable && run.error.is_none()
}

/// Turns a trial's events into one line of progress, and passes each warning on once.
struct Quiet<'q> {
    trials: &'q Trials<'q>,
    /// There is none while several trials run.
    label: Option<&'q str>,
    last_run: Mutex<Option<RunId>>,
}

impl Reporter for Quiet<'_> {
    fn report(&self, event: Event) {
        let outer = self.trials.setting.reporter;
        let task = |title: &str, bytes| {
            if let Some(label) = self.label {
                outer.report(Event::Progress(Progress::Task { title: format!("{label}: {title}"), bytes }));
            }
        };
        match &event {
            Event::CellStarted(run) => {
                *self.last_run.lock().unwrap_or_else(PoisonError::into_inner) = Some(run.id.clone())
            }
            Event::StepStarted(name) => task(name, None),
            Event::Progress(Progress::Task { title, bytes }) => task(title, *bytes),
            Event::Progress(Progress::Bytes(_)) if self.label.is_some() => outer.report(event),
            Event::Warning(text) if self.trials.is_untold(text) => outer.report(event),
            Event::Progress(Progress::Warning(text)) if self.trials.is_untold(text) => outer.report(event),
            _ => {}
        }
    }
}
