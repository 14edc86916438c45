//! Replays, resumes and enters runs, from their records alone.

mod clock;
mod recommit;
mod repeat;
mod run;

use repro_core::{CellResult, Error, Host, Result, read_text};
use repro_git::Project;
use repro_job::{Shell, edited_paths};
use repro_model::{Outcome, Repeats, Resumed, Snapshot, StepRecord, first_of};
use repro_plan::StartingPoint;
use repro_workflow::MAX_FILE_BYTES;

pub use self::clock::ClockStart;
use self::recommit::with_edits;
pub(crate) use self::repeat::{Repeat, carry_over};
pub use self::run::{Recorded, Verdict};
use crate::inputs::Reach;

/// How many edited files a warning names.
const NAMED_EDITS: usize = 5;

impl Recorded {
    pub fn replay(&self, host: Host) -> Result<CellResult> {
        self.exactly(host)?.run(Repeats::Replay(self.record.id.clone()))
    }

    /// Goes on from the failed step, or from an earlier one, with the edits in `project`.
    pub fn resume(&self, host: Host, from: Option<&str>, project: Option<&Project>) -> Result<CellResult> {
        let id = &self.record.id;
        self.check_not_kept()?;
        let spec = self.spec(&host)?;
        let snapshot = self
            .inputs
            .failure
            .as_ref()
            .ok_or_else(|| Error::input(format!("run {id} has no failed step to resume from")))?;
        let position = from.map_or(Ok(snapshot.step), |name| spec.position_of(name))?;
        if position > snapshot.step {
            return Err(Error::input(format!(
                "run {id} failed at step {}, and cannot resume from a later one",
                snapshot.step + 1
            )));
        }
        let relation = Repeats::Resume(id.clone());
        let unedited = self.inputs.sources.as_ref().map(|(tree, _)| *tree);
        let Some(project) = project else {
            if unedited.is_some() {
                host.warn("this folder is not the run's project, so there are no edits to take");
            }
            return self.at_failure(host, snapshot, position)?.run(relation);
        };
        let current = read_text(&project.root.join(&self.record.workflow), MAX_FILE_BYTES);
        if unedited.is_some() && current.is_ok_and(|text| text != self.inputs.workflow) {
            host.warn(
                "the workflow has changed, and the run goes on with its own: `repro build` takes the new one",
            );
        }

        let lease = host.store.lease()?;
        let edited = with_edits(self, &spec, project, &host, &lease)?;
        let mut repeat = edited.recorded.at_failure(host, snapshot, position)?;
        repeat.edited_files = edited.own_files;
        repeat.root = Some(&project.root);
        if let Some(start) = &mut repeat.spec.start {
            start.unedited = unedited;
            announce_edits(&host, start)?;
        }
        repeat.run(relation)
    }

    /// Opens the filesystem as the failing step left it. Before another step, or after a run that did not fail, it gets
    /// there by replay.
    pub fn enter<T>(&self, host: Host, before: Option<&str>, session: impl FnMut(Shell) -> T) -> Result<T> {
        if let Some(snapshot) = self.inputs.failure.as_ref().filter(|_| before.is_none()) {
            return self.at_failure(host, snapshot, snapshot.step)?.open_shell(snapshot.step, session);
        }
        let repeat = self.exactly(host)?;
        let next = before.map_or(Ok(repeat.spec.steps().len()), |name| repeat.spec.position_of(name))?;
        if repeat.spec.start.as_ref().is_some_and(|start| next < start.earlier_steps.len()) {
            return Err(Error::input(
                "that step ran before this run was resumed: open the run that it was resumed from",
            ));
        }
        repeat.open_shell(next, session)
    }

    fn check_not_kept(&self) -> Result<()> {
        if !self.record.is_kept() {
            return Ok(());
        }
        Err(Error::with_hint(
            format!("run {} ran among kept files, which its record does not hold", self.record.id),
            format!("`repro shell --cell {} --keep` enters them", self.record.cell),
        ))
    }

    /// The job that takes in just what this run did.
    pub(crate) fn exactly<'a>(&'a self, host: Host<'a>) -> Result<Repeat<'a>> {
        let mut spec = self.spec(&host)?;
        self.check_not_kept()?;
        if !self.record.is_replayable {
            let usual = match self.record.is_trial() {
                true => "it took some of its packages from other trials",
                false => "it ran on the host's network, so nothing was recorded",
            };
            let cause = self.record.error.as_deref().unwrap_or(usual);
            return Err(Error::input(format!("run {} cannot be replayed: {cause}", self.record.id)));
        }
        spec.start = self.inputs.resumed.clone().map(|resumed| self.starting_point(resumed));
        Ok(Repeat { host, of: self, spec, reach: Reach::Nowhere, edited_files: None, root: None })
    }

    /// The job that starts on the filesystem of the failure, with the step at `position` next.
    fn at_failure<'a>(&'a self, host: Host<'a>, snapshot: &Snapshot, position: usize) -> Result<Repeat<'a>> {
        let earlier = self.record.steps.iter().take(position).map(|step| {
            let reason = (step.outcome != Outcome::Skipped).then(|| format!("as in run {}", self.record.id));
            StepRecord {
                duration_ms: 0,
                saved_ms: None,
                usage: None,
                annotations: Vec::new(),
                reason: reason.or(step.reason.clone()),
                ..step.clone()
            }
        });
        let mut spec = self.spec(&host)?.with_pins(self.inputs.met.clone());
        spec.start = Some(self.starting_point(Resumed {
            snapshot: snapshot.clone(),
            earlier: earlier.collect(),
            unedited: None,
        }));
        // A bundle may name any project and ref, so a run that came in one must not read their caches.
        let reach = if self.record.is_foreign { Reach::Network } else { Reach::NetworkAndStore };
        Ok(Repeat { host, of: self, spec, reach, edited_files: None, root: None })
    }
}

fn announce_edits(host: &Host, start: &StartingPoint) -> Result<()> {
    let Some((before, (after, _))) = start.unedited.zip(start.sources.as_ref()) else { return Ok(()) };
    let edits = edited_paths(&host.store.read_tree(before)?, &host.store.read_tree(*after)?);
    if edits.is_empty() {
        host.note("the working tree has no edits");
    } else {
        host.warn(&format!(
            "the steps before step {} have not seen your edits to {}: if one of them builds those, pass --from STEP",
            start.earlier_steps.len() + 1,
            first_of(NAMED_EDITS, edits.iter().map(|path| path.display())).join(", ")
        ));
    }
    Ok(())
}
