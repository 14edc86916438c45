//! Follows a Slurm job to its end, and imports its run into the store.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use fs_err as fs;
use repro_cache::{Content, IfPresent, Lease};
use repro_core::{CellResult, Error, Event, Result};
use repro_envs::Progress;
use repro_model::{Digest, Outcome, RunRecord, StepRecord};

use super::messages::{End, Inbox, Message, decode};
use super::queue::{self, State};
use super::{BUNDLE, Cluster, OUTPUT};
use crate::executor::Attempt;
use crate::planned::PlannedJob;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A job that sends nothing for this long counts as lost, whatever Slurm says.
const MAX_SILENCE: Duration = Duration::from_secs(300);
/// How long the last messages of a job that completed may take to cross the shared filesystem.
const COMPLETED_GRACE: Duration = Duration::from_secs(65);
/// How long to wait for the last messages of a job that failed or was killed.
const FAILED_GRACE: Duration = Duration::from_secs(4);
/// How many lines of a lost job's own output are shown.
const LAST_LINES: usize = 5;

/// A Slurm job that has been submitted. Dropping this cancels the job, unless it has reported its end.
pub struct Submitted<'a> {
    cluster: &'a Cluster,
    planned: &'a PlannedJob<'a>,
    id: String,
    folder: PathBuf,
    since: Instant,
    is_over: bool,
    /// The record as far as messages have told of it, in case the whole one never arrives.
    partial: Option<RunRecord>,
    current_step: Option<String>,
}

impl<'a> Submitted<'a> {
    pub fn new(cluster: &'a Cluster, planned: &'a PlannedJob, id: String, folder: PathBuf) -> Self {
        Self {
            cluster,
            planned,
            id,
            folder,
            since: Instant::now(),
            is_over: false,
            partial: None,
            current_step: None,
        }
    }

    pub fn follow(mut self) -> Result<Attempt> {
        let _span = tracing::info_span!("slurm_job", job = self.id).entered();
        let lease = self.planned.runner.store.lease()?;
        let logs = lease.directory("run")?;
        let end = self.wait(&logs)?;
        self.is_over = end.is_ok();
        for text in self.own_output().lines().filter_map(|line| line.strip_prefix("warning: ")) {
            self.report(Event::Warning(text));
        }
        match end {
            Ok(End::Ran { failed_step, left_out, artifacts }) => {
                let record = self.take_run(&lease, &left_out)?;
                let mut withheld =
                    repro_builtins::withheld::receive(&lease, &self.folder.join(super::WITHHELD_OUT))?;
                for (name, expires, replaces) in artifacts {
                    let if_present = if replaces { IfPresent::Replace } else { IfPresent::Merge };
                    let Some(&tree) = record.artifacts.get(&name) else { continue };
                    lease.add_artifact(&record, &name, tree, expires, if_present)?;
                    let others = lease.store().read_tree(tree)?;
                    let own = withheld.remove(&name).unwrap_or_default();
                    self.planned.runner.plan.withheld.add(&record.build, &name, &others, own, if_present);
                }
                self.result(record.result.unwrap_or(Outcome::Failure), Some(record), None, failed_step)
            }
            Ok(End::Refused(cause)) => Ok(Attempt::Refused(cause.into())),
            Ok(End::Broke(fault)) => {
                self.keep_partial(&lease, &logs, Outcome::Failure, &fault.message)?;
                Err(fault.into())
            }
            Err(cause) => {
                let is_cancelled = self.planned.runner.interrupt.is_cancelled();
                let outcome = if is_cancelled { Outcome::Cancelled } else { Outcome::Failure };
                let cause = if is_cancelled { "cancelled" } else { &cause };
                let cause = self.planned.spec.masker()?.mask(&format!("Slurm job {}: {cause}", self.id));
                let record = self.keep_partial(&lease, &logs, outcome, &cause)?;
                self.result(outcome, record, Some(cause), None)
            }
        }
    }

    fn report(&self, event: Event) {
        self.planned.runner.report(event);
    }

    fn task(&self, title: String) {
        self.report(Event::Progress(Progress::Task { title, bytes: None }));
    }

    /// Forwards the job's events until it ends. Returns its last message, or why that will never come.
    fn wait(&mut self, logs: &Path) -> Result<Result<End, String>> {
        let interrupt = self.planned.runner.interrupt;
        let mut inbox = Inbox::new(&self.folder);
        let mut last_heard = Instant::now();
        let mut has_begun = false;
        let mut is_signalled = false;
        let mut known = State::Unknown;
        let mut changed = Instant::now();
        self.task(format!("Submitted as Slurm job {}", self.id));
        loop {
            let messages = inbox.take()?;
            let is_quiet = messages.is_empty();
            for message in messages {
                last_heard = Instant::now();
                has_begun = true;
                if let Some(end) = self.pass_on(message, logs)? {
                    return Ok(Ok(end));
                }
            }
            if interrupt.is_aborted() || interrupt.is_cancelled() && !has_begun {
                return Ok(Err(String::new()));
            }
            // A signal cancels the cell as Ctrl-C would on this machine, so its `always()` steps still run.
            if interrupt.is_cancelled() && !std::mem::replace(&mut is_signalled, true) {
                let told = queue::call("scancel", &["--batch", "--signal=INT", &self.id], "");
                if let Err(fault) = told
                    && !matches!(known, State::Ended(_))
                {
                    self.report(Event::Warning(&fault.to_string()));
                }
            }
            if !is_quiet {
                continue;
            }
            let state = self.cluster.queue.state_of(&self.id, self.since);
            if state != known && state != State::Unknown {
                match &state {
                    State::Waiting(why) => self.task(format!("Slurm job {} waits: {why}", self.id)),
                    State::Running(node) if !has_begun => {
                        self.task(format!("Slurm job {} starts on {node}", self.id))
                    }
                    _ => {}
                }
                let has_ended = |state: &State| matches!(state, State::Ended(_));
                // The wait for last messages starts at the first ended state, as `COMPLETING` precedes the final one.
                if !(has_ended(&known) && has_ended(&state)) {
                    changed = Instant::now();
                }
                tracing::debug!(job = self.id, ?state, "Slurm has news");
                known = state.clone();
            }
            match state {
                State::Waiting(_) => last_heard = Instant::now(),
                State::Stuck(why) => return Ok(Err(format!("it can never start: {why}"))),
                State::Ended(how) if changed.elapsed() > grace_after(&how) => {
                    return Ok(Err(self.why_lost(&how, has_begun)));
                }
                _ if last_heard.elapsed() > MAX_SILENCE => {
                    return Ok(Err(format!(
                        "it is lost, after {} minutes with no sign of life",
                        MAX_SILENCE.as_secs() / 60
                    )));
                }
                _ => {}
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn pass_on(&mut self, message: Message, logs: &Path) -> Result<Option<End>> {
        match message {
            Message::Alive => {}
            Message::Note(text) => self.report(Event::Note(&text)),
            Message::Warning(text) => self.report(Event::Warning(&text)),
            Message::Task(title) => self.task(title),
            Message::Ready => self.report(Event::TaskEnded),
            Message::Group(title) => self.report(Event::Group(title.as_deref())),
            Message::Mask(secret) => self.report(Event::Mask(&secret)),
            Message::Started(record) => {
                self.report(Event::CellStarted(&record));
                self.partial = Some(*record);
            }
            Message::StepStarted(name) => {
                self.report(Event::StepStarted(&name));
                self.current_step = Some(name);
            }
            Message::Output(encoded) => {
                let bytes = decode(&encoded);
                let step = self.partial.as_ref().map_or(0, |record| record.steps.len());
                self.report(Event::Output(&bytes));
                fs::OpenOptions::new()
                    .create(true)
                    .append(true)
                    .open(logs.join(format!("{step}.log")))?
                    .write_all(&bytes)?;
            }
            Message::StepFinished(step) => {
                self.report(Event::StepFinished(&step));
                self.current_step = None;
                if let Some(record) = &mut self.partial {
                    record.steps.push(step);
                }
            }
            Message::End(end) => return Ok(Some(end)),
        }
        Ok(None)
    }

    fn own_output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join(OUTPUT)).unwrap_or_default()).into()
    }

    fn why_lost(&self, how: &str, has_begun: bool) -> String {
        let output = self.own_output();
        let lines: Vec<&str> = output.lines().collect();
        let last: String = lines[lines.len().saturating_sub(LAST_LINES)..]
            .iter()
            .map(|line| format!("\n  {line}"))
            .collect();
        let advice = match how {
            "FAILED" if !has_begun => {
                "\nThe nodes must see repro, the project and the folder of --spool at the same paths"
            }
            _ => "",
        };
        format!("it ended without a result ({how}){last}{advice}")
    }

    fn take_run(&self, lease: &Lease, left_out: &[Digest]) -> Result<RunRecord> {
        let runner = self.planned.runner;
        let trees = left_out.iter().map(|tree| Content::Tree(*tree));
        self.task("Taking the run from its node".into());
        // Cells share layers, and the lock keeps two cells from downloading the same one.
        let one_at_a_time = runner.store.lock("layers of nodes")?;
        if !lease.obtain(&trees.collect::<Vec<_>>(), &())? {
            return Err(Error::Machine(format!(
                "the server does not give the layers that Slurm job {} sent it",
                self.id
            )));
        }
        drop(one_at_a_time);
        let record = lease.read_own_bundle(&self.folder.join(BUNDLE), left_out, &())?;
        self.report(Event::TaskEnded);
        let pinned = lease
            .inputs(&record)
            .map_err(Error::from)
            .and_then(|inputs| Ok(runner.options.pins.adopt(&record.cell, &inputs)?));
        // A run that was cancelled before it began has no inputs.
        if let Err(fault) = pinned
            && record.rootfs.is_some()
        {
            self.report(Event::Warning(&fault.to_string()));
        }
        Ok(record)
    }

    /// Stores a record of the steps and logs that the messages told of, for a job whose bundle never came.
    fn keep_partial(
        &mut self,
        lease: &Lease,
        logs: &Path,
        outcome: Outcome,
        cause: &str,
    ) -> Result<Option<RunRecord>> {
        let Some(mut record) = self.partial.take() else { return Ok(None) };
        record
            .steps
            .extend(self.current_step.take().map(|name| StepRecord::skipped(None, name).ended_as(outcome)));
        record.duration_ms = record.started.duration_until(jiff::Timestamp::now()).as_millis().max(0) as u64;
        record.result = Some(outcome);
        record.error = Some(cause.into());
        Ok(Some(lease.add_run(record, logs)?))
    }

    fn result(
        &self,
        result: Outcome,
        record: Option<RunRecord>,
        reason: Option<String>,
        failed_step: Option<String>,
    ) -> Result<Attempt> {
        let spec = &self.planned.spec;
        let tolerated = spec.is_tolerated()?;
        // A record has the whole cause, so the result needs only its first line.
        let reason = reason.map(|reason| {
            if record.is_some() { reason.lines().next().unwrap_or_default().into() } else { reason }
        });
        Ok(Attempt::Ran(
            CellResult { tolerated, record, reason, failed_step, ..CellResult::new(&spec.cell, result) }
                .into(),
        ))
    }
}

/// Returns how long to wait for the last messages of a job that ended in this state.
fn grace_after(state: &str) -> Duration {
    if state == "COMPLETED" { COMPLETED_GRACE } else { FAILED_GRACE }
}

impl Drop for Submitted<'_> {
    fn drop(&mut self) {
        if !self.is_over {
            // On a node that is down, the job may never finish ending, so no later job may depend on it.
            self.cluster
                .submitted
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .retain(|(_, job)| *job != self.id);
            if let Err(fault) = queue::call("scancel", &["--quiet", &self.id], "") {
                self.report(Event::Warning(&format!("Slurm job {} may still be there: {fault}", self.id)));
            }
        }
        repro_cache::remove_all(&self.folder).ok();
    }
}
