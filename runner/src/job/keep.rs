//! Writes down what a job consumes, and the filesystem that its first failure leaves.

use std::collections::BTreeSet;
use std::path::Path;

use repro_cache::{Choice, Lease, Meter, Place, Screen, Stamps};
use repro_envs::Progress;
use repro_model::{Digest, RunInputs, RunRecord, Slice, Snapshot, SourceCheckout, Taken};
use repro_recorder::Recorder;
use serde_json::{Value, json};

use super::machine::Part;
use super::stored::Unnamed;
use super::{ActionStep, Job, Purpose, Request, StepResult, step_pins};
use crate::git::ORIGIN_USED;
use crate::pinning::StepPinning;
use crate::recorded::Repeat;
use crate::{Event, Result, host};

/// How many of the files that are left out a message names.
const NAMED: usize = 5;

/// What remains of a job once its sandbox is gone.
pub struct Kept {
    purpose: Purpose,
    inputs: RunInputs,
    screen: Screen,
    /// The results of its steps, and how much its masker knew.
    stored: (Vec<Unnamed>, usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Folder {
    /// Its files' times mean nothing.
    Timeless,
    Plain,
    Upper,
}

pub fn masked(value: Value, screen: &Screen) -> Value {
    match value {
        Value::String(text) => screen.mask(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| masked(item, screen)).collect(),
        Value::Object(entries) => {
            entries.into_iter().map(|(key, value)| (screen.mask(&key), masked(value, screen))).collect()
        }
        other => other,
    }
}

pub fn listed(names: &[String]) -> String {
    repro_model::first_of(NAMED, names.iter()).join(", ")
}

impl Job<'_> {
    /// Stores a folder of the host. `shown` is where steps see it.
    pub(super) fn capture(
        &mut self,
        folder: &Path,
        shown: &Path,
        kind: Folder,
        meter: &dyn Meter,
    ) -> Result<Digest> {
        let mut capture = self.lease.capture(Stamps::default(), meter)?;
        (capture.screen, capture.is_lenient) = (self.log.masker.screen(), true);
        (capture.with_mtimes, capture.is_overlay) = (kind != Folder::Timeless, kind == Folder::Upper);
        let place = Place {
            directory: fs_err::File::open(folder)?.into_parts().0.into(),
            name: ".".into(),
            shown: shown.into(),
        };
        capture.add(&place, "".as_ref(), &|_, _| Choice { keep: true, descend: true })?;
        let captured = capture.finish()?;
        self.inputs.left_out.extend(captured.left_out);
        Ok(captured.tree)
    }

    /// Call it when a step has failed, before its effects count.
    pub(super) fn keep_failure(&mut self) {
        if self.purpose != Purpose::Run || self.inputs.failure.is_some() {
            return;
        }
        let runner = self.request.runner;
        runner.report(Event::Progress(Progress::Task {
            title: "Keeping the files as the step left them".into(),
            bytes: None,
        }));
        let snapshot = self.snapshot();
        runner.report(Event::TaskEnded);
        match snapshot {
            Ok(snapshot) => self.inputs.failure = Some(snapshot),
            Err(fault) => runner.report(Event::Warning(
                &self.log.masker.mask(&format!("the files could not be kept: {fault}")),
            )),
        }
    }

    fn snapshot(&mut self) -> Result<Snapshot> {
        let (mut snapshot, limits) = (self.state.snapshot(&self.log.masker.screen()), self.limits);
        // A resumed run must start a `background` step anew.
        let earlier = self
            .background
            .first()
            .map(|first| first.effects.step)
            .into_iter()
            .chain(self.record.first_failure());
        (snapshot.step, snapshot.layers) =
            (earlier.min().unwrap_or(self.record.steps.len()), self.environment.layers.len());
        snapshot.tags = self.images.tags_without_secrets(&self.log.masker.screen());
        for part in self.machine.stack() {
            snapshot.stack.push(match part {
                Part::Stored(slice) => slice,
                Part::Upper(upper) => {
                    Slice::Changes(self.capture(&upper, "/".as_ref(), Folder::Upper, &limits)?)
                }
            });
        }
        for bind in self.machine.folders().cloned().collect::<Vec<_>>() {
            snapshot.folders.push(self.capture(&bind.source, &bind.target, Folder::Plain, &limits)?);
        }
        Ok(snapshot)
    }

    pub(super) fn note_origin_use(&mut self) {
        self.has_used_origin |= self.machine.sandbox.files().metadata(ORIGIN_USED.as_ref()).is_ok();
    }

    pub(super) fn into_kept(mut self) -> Result<Kept> {
        let (request, screen) = (self.request, self.log.masker.screen());
        self.end_pinning();
        if self.purpose == Purpose::Run {
            self.inputs.quiet_steps = self.seen_quiet();
            let mut origin = request.repeat.and_then(|repeat| repeat.of.inputs.origin);
            if self.has_used_origin && request.repeat.is_none() {
                let folder = self.machine.origin.clone();
                let view = self.capture(&folder, "origin".as_ref(), Folder::Timeless, &())?;
                origin = Some([view, request.source.store_origin_objects(&request.cell.workflow.trigger)?]);
            }
            let steps = (1..).zip(&request.body()?.steps);
            let contexts = request.context.values.iter().filter(|(name, _)| *name != "runner");
            self.inputs = RunInputs {
                workflow: screen.mask(&request.cell.file().source),
                short_name: request.cell.workflow.short_name.clone(),
                context: contexts.map(|(name, value)| (name.into(), masked(json!(value), &screen))).collect(),
                build: request.build(),
                commit_time: request.source.revision.commit_time,
                variables: request
                    .declared
                    .vars
                    .iter()
                    .map(|(name, value)| (name.clone(), screen.mask(value)))
                    .collect(),
                skipped: steps
                    .filter(|(_, step)| request.is_left_out(step))
                    .map(|(number, _)| number)
                    .collect(),
                secrets: request.runner.options.secrets.names(),
                passed_secrets: request
                    .passed_secrets
                    .as_ref()
                    .map(|passed| passed.names_in(&request.runner.options.secrets)),
                replacements: request.runner.plan.config.actions.clone(),
                replaced_packages: request.declared.replace.clone(),
                cache_mode: request.cache_mode(),
                host: host::describe(self.gpus.as_ref()),
                environment: self.environment.record(),
                images: self.images.inputs,
                resumed: request.repeat.and_then(|repeat| repeat.resumed.clone()),
                origin,
                untracked: request
                    .repeat
                    .map_or(&request.source.edits.untracked, |repeat| &repeat.untracked)
                    .iter()
                    .map(|path| screen.mask(path))
                    .collect(),
                ..self.inputs
            };
        }
        Ok(Kept {
            purpose: self.purpose,
            inputs: self.inputs,
            screen,
            stored: (self.stored.unnamed, self.log.masker.size()),
        })
    }
}

impl Kept {
    /// Stores the recording and the inputs. With `pinning`, what the steps met is pinned.
    pub fn finish(
        self,
        request: &Request,
        lease: &Lease,
        record: &mut RunRecord,
        recorder: Option<&Recorder>,
        pinning: Option<&StepPinning>,
    ) -> Result<()> {
        let (Self { purpose, mut inputs, screen, stored: (results, known) }, runner) = (self, request.runner);
        if let Some(recorder) = recorder {
            recorder
                .take_notices()
                .iter()
                .for_each(|notice| runner.report(Event::Warning(&screen.mask(notice))));
            inputs.met = request.repeat.map(|repeat| repeat.of.inputs.met.clone()).unwrap_or_default();
            inputs.met.add(recorder.met(&screen));
            let recording = recorder.finish(&screen)?;
            results
                .into_iter()
                .try_for_each(|result| result.publish(lease, &recording.exchanges, (&screen, known)))?;
            (inputs.exchanges, inputs.bodies) = (recording.exchanges, recording.bodies);
            inputs.left_out.extend(recording.left_out);
            pinning
                .map(|pinning| step_pins::record(request, purpose, record, &inputs.met, pinning))
                .transpose()?;
        }
        if purpose != Purpose::Run {
            return Ok(());
        }
        inputs.left_out.sort();
        inputs.left_out.dedup();
        if !inputs.left_out.is_empty() {
            let note = format!(
                "the record leaves out what holds a secret, or cannot be read: {}",
                listed(&inputs.left_out)
            );
            runner.report(Event::Note(&note));
        }
        record.trees = inputs
            .trees()
            .into_iter()
            .chain(record.artifacts.values().copied())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        Ok(lease.save_inputs(&record.id, &inputs)?)
    }
}

impl<'a> ActionStep<'_, 'a> {
    /// What the repeated run took in at this step, and this one has not yet.
    pub fn recorded(&self) -> impl Iterator<Item = &'a Taken> + use<'a> {
        let step = self.effects.step;
        let all = self.request().repeat.and_then(|repeat: &'a Repeat| repeat.of.inputs.taken.get(&step));
        all.into_iter().flatten().skip(self.job.inputs.taken.get(&step).map_or(0, Vec::len))
    }

    pub fn take(&mut self, taken: Taken) {
        if matches!(taken, Taken::Checkout { .. }) {
            self.job.stored.checked_out = Some(jiff::Timestamp::now().into());
        }
        self.job.inputs.taken.entry(self.effects.step).or_default().push(taken);
    }

    pub fn screen(&self) -> Screen {
        self.job.log.masker.screen()
    }

    /// Stores a folder that is about to appear at `shown`. A job that leaves no record stores nothing.
    pub fn keep_folder(&mut self, folder: &Path, shown: &Path) -> StepResult<Digest> {
        if self.job.purpose != Purpose::Run {
            return Ok(Digest([0; 32]));
        }
        Ok(self.job.capture(folder, shown, Folder::Timeless, &self.limits)?)
    }

    /// Says that the project's own files now lie at `destination`, within the home folder.
    pub fn note_sources(
        &mut self,
        tree: Digest,
        destination: &Path,
        checkout: Option<SourceCheckout>,
    ) -> StepResult {
        let place = destination.to_string_lossy();
        match &self.job.inputs.sources {
            Some((edited, own))
                if *own == place && self.request().repeat.is_some_and(|repeat| repeat.resumed.is_some()) =>
            {
                self.job.lay_edits(tree, *edited, destination)?;
            }
            Some(_) => {}
            None => {
                self.job.inputs.sources = Some((tree, place.into()));
                self.job.inputs.checkout = checkout;
            }
        }
        Ok(())
    }
}
