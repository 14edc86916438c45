//! Follows a job to its end, and takes its run into the store.

use std::io::Write;
use std::path::PathBuf;
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use fs_err as fs;
use repro_cache::{Content, IfPresent, Lease};
use repro_envs::Progress;
use repro_model::{Digest, Outcome, RunRecord, StepRecord};

use super::messages::{End, Inbox, Message, decode};
use super::queue::{self, State};
use super::{BUNDLE, Cluster, OUTPUT};
use crate::job::Request;
use crate::{CellResult, Error, Event, Result};

const TICK: Duration = Duration::from_millis(100);
/// A job that shows no life for this long is lost, whatever Slurm says.
const SILENCE: Duration = Duration::from_secs(300);
/// How long a job's last words may take to get here: after it ended by itself, and after it was ended.
const LAG: Duration = Duration::from_secs(65);
const SHORT_LAG: Duration = Duration::from_secs(4);
/// How many lines of a lost job's own output are shown.
const LAST_LINES: usize = 5;

/// Dropping it cancels a job that has not told of its end.
pub struct Submitted<'a> {
    cluster: &'a Cluster,
    request: &'a Request<'a>,
    id: String,
    folder: PathBuf,
    since: Instant,
    is_over: bool,
    /// What is known of the run, in case its record never comes.
    partial: Option<RunRecord>,
    current_step: Option<String>,
}

impl<'a> Submitted<'a> {
    pub fn new(cluster: &'a Cluster, request: &'a Request, id: String, folder: PathBuf) -> Self {
        Self {
            cluster,
            request,
            id,
            folder,
            since: Instant::now(),
            is_over: false,
            partial: None,
            current_step: None,
        }
    }

    pub fn follow(mut self, refusal: &mut Option<Error>) -> Result<CellResult> {
        let lease = self.request.runner.store.lease()?;
        let logs = lease.directory("run")?;
        let end = self.wait(&logs)?;
        self.is_over = end.is_ok();
        self.own_output()
            .lines()
            .filter_map(|line| line.strip_prefix("warning: "))
            .for_each(|text| self.report(Event::Warning(text)));
        match end {
            Ok(End::Ran { failed_step, left_out, artifacts }) => {
                let record = self.take_run(&lease, &left_out)?;
                let mut withheld = crate::withheld::receive(&lease, &self.folder.join(super::WITHHELD_OUT))?;
                for (name, expires, replaces) in artifacts {
                    let if_present = if replaces { IfPresent::Replace } else { IfPresent::Merge };
                    let Some(&tree) = record.artifacts.get(&name) else { continue };
                    lease.add_artifact(&record, &name, tree, expires, if_present)?;
                    let others = lease.store().read_tree(tree)?;
                    let own = withheld.remove(&name).unwrap_or_default();
                    self.request.runner.plan.withheld.add(&record.build, &name, &others, own, if_present);
                }
                self.result(record.result.unwrap_or(Outcome::Failure), Some(record), None, failed_step)
            }
            Ok(End::Refused(cause)) => {
                *refusal = Some(cause.into());
                Err(Error::Interrupted)
            }
            Ok(End::Broke(fault)) => {
                self.keep_partial(&lease, &logs, Outcome::Failure, &fault.message)?;
                Err(fault.into())
            }
            Err(cause) => {
                let is_asked = self.request.runner.interrupt.is_cancelled();
                let (outcome, cause) = if is_asked {
                    (Outcome::Cancelled, "cancelled".into())
                } else {
                    (Outcome::Failure, cause)
                };
                let cause = self.request.masker()?.mask(&format!("Slurm job {}: {cause}", self.id));
                let record = self.keep_partial(&lease, &logs, outcome, &cause)?;
                self.result(outcome, record, Some(cause), None)
            }
        }
    }

    fn report(&self, event: Event) {
        self.request.runner.report(event);
    }

    fn task(&self, title: String) {
        self.report(Event::Progress(Progress::Task { title, bytes: None }));
    }

    /// Passes the job's events on. Returns its end, or why there will be none.
    fn wait(&mut self, logs: &std::path::Path) -> Result<Result<End, String>> {
        let (interrupt, mut inbox) = (self.request.runner.interrupt, Inbox::new(&self.folder));
        let (mut heard, mut has_begun, mut is_told) = (Instant::now(), false, false);
        let (mut known, mut changed) = (State::Unknown, Instant::now());
        self.task(format!("Submitted as Slurm job {}", self.id));
        loop {
            let messages = inbox.take()?;
            let is_quiet = messages.is_empty();
            for message in messages {
                (heard, has_begun) = (Instant::now(), true);
                if let Some(end) = self.pass_on(message, logs)? {
                    return Ok(Ok(end));
                }
            }
            if interrupt.is_aborted() || interrupt.is_cancelled() && !has_begun {
                return Ok(Err(String::new()));
            }
            // The cell is cancelled as it would be here, so its `always()` steps still run.
            if interrupt.is_cancelled() && !std::mem::replace(&mut is_told, true) {
                let told = queue::call("scancel", &["--batch", "--signal=INT", &self.id], "");
                told.err()
                    .filter(|_| !matches!(known, State::Ended(_)))
                    .inspect(|fault| self.report(Event::Warning(&fault.to_string())));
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
                changed = if has_ended(&known) && has_ended(&state) { changed } else { Instant::now() };
                known = state.clone();
            }
            match state {
                State::Waiting(_) => heard = Instant::now(),
                State::Stuck(why) => return Ok(Err(format!("it can never start: {why}"))),
                State::Ended(how) if changed.elapsed() > if how == "COMPLETED" { LAG } else { SHORT_LAG } => {
                    return Ok(Err(self.why_lost(&how, has_begun)));
                }
                _ if heard.elapsed() > SILENCE => {
                    return Ok(Err(format!(
                        "it is lost, after {} minutes with no sign of life",
                        SILENCE.as_secs() / 60
                    )));
                }
                _ => {}
            }
            std::thread::sleep(TICK);
        }
    }

    fn pass_on(&mut self, message: Message, logs: &std::path::Path) -> Result<Option<End>> {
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
                let (bytes, step) =
                    (decode(&encoded), self.partial.as_ref().map_or(0, |record| record.steps.len()));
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
                self.partial.iter_mut().for_each(|record| record.steps.push(step.clone()));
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
        let (runner, trees) = (self.request.runner, left_out.iter().map(|tree| Content::Tree(*tree)));
        self.task("Taking the run from its node".into());
        // Cells share layers, which need to come only once.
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
        pinned
            .err()
            .filter(|_| record.rootfs.is_some())
            .inspect(|fault| self.report(Event::Warning(&fault.to_string())));
        Ok(record)
    }

    /// Files the steps and logs that were heard of.
    fn keep_partial(
        &mut self,
        lease: &Lease,
        logs: &std::path::Path,
        outcome: Outcome,
        cause: &str,
    ) -> Result<Option<RunRecord>> {
        let Some(mut record) = self.partial.take() else { return Ok(None) };
        record
            .steps
            .extend(self.current_step.take().map(|name| StepRecord::skipped(None, name).ended_as(outcome)));
        record.duration_ms = record.started.duration_until(jiff::Timestamp::now()).as_millis().max(0) as u64;
        (record.result, record.error) = (Some(outcome), Some(cause.into()));
        Ok(Some(lease.add_run(record, logs)?))
    }

    fn result(
        &self,
        result: Outcome,
        record: Option<RunRecord>,
        reason: Option<String>,
        failed_step: Option<String>,
    ) -> Result<CellResult> {
        let request = self.request;
        let tolerated = request.body()?.continue_on_error.as_ref().map(|flag| flag.flag(&request.context));
        let tolerated = tolerated.transpose().map_err(|fault| request.error(fault))?.unwrap_or(false);
        let reason = reason.map(|reason| {
            if record.is_some() { reason.lines().next().unwrap_or_default().into() } else { reason }
        });
        Ok(CellResult {
            cell: request.cell.cell.clone(),
            result,
            tolerated,
            record,
            reason,
            failed_step,
            fault: None,
        })
    }
}

impl Drop for Submitted<'_> {
    fn drop(&mut self) {
        if !self.is_over {
            // On a node that is gone it may never finish ending, so no job must wait for that.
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
