//! Takes one cell through its steps, and keeps its record.

mod action_files;
mod action_step;
mod advice;
mod artifacts;
mod background;
mod caches;
mod composite;
mod effects;
mod installed;
mod javascript;
mod keep;
mod limits;
mod machine;
mod network;
mod pin;
mod post;
mod process;
mod request;
mod resume;
mod script;
mod shell;
mod state;
mod step;
mod step_error;
mod toolkit;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use repro_cache::Lease;
use repro_envs::Environment;
use repro_model::{Outcome, RootfsId, RunId, RunInputs, RunRecord, StepPins};
use repro_recorder::Recorder;
use repro_workflow::Diagnostic;
use repro_workflow::expr::Status;

use self::action_files::Actions;
pub use self::action_step::{ActionStep, Inputs};
pub use self::artifacts::Available;
use self::caches::Caches;
pub use self::caches::{Keyed, Wanted};
use self::limits::Limits;
use self::machine::Machine;
pub use self::pin::pin;
pub use self::request::{Request, display_name, step_names, with_matrix};
pub use self::resume::capture_sources;
pub use self::shell::{Shell, shell};
use self::state::State;
pub use self::step_error::{StepError, StepResult};
use crate::actions::Served;
use crate::hash_files::Hashes;
use crate::output::{Log, Masker};
use crate::{CellResult, Error, Event, Result, WorkflowFile};

/// Only a run leaves a record, entries and artifacts.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Run,
    Shell,
    /// Nothing is restored either, so the steps that a miss leads to are pinned.
    Pin,
}

/// A cell whose sandbox is running.
struct Job<'a> {
    request: &'a Request<'a>,
    purpose: Purpose,
    lease: &'a Lease<'a>,
    record: &'a mut RunRecord,
    environment: Environment<'a>,
    machine: Machine,
    log: Log<'a>,
    state: State,
    limits: Limits<'a>,
    posts: Vec<post::Pending>,
    actions: Actions,
    toolkit: toolkit::Toolkit,
    /// How many parts of steps have begun.
    parts: usize,
    background: Vec<background::Background<'a>>,
    /// The process of a `background` step that has just been started.
    detached: Option<process::Running<'a>>,
    /// While only what sets the cell up is applied: whether that includes scripts.
    setting_up: Option<bool>,
    hashes: Hashes,
    caches: Caches,
    /// None on the host's network.
    recorder: Option<&'a Recorder<'a>>,
    /// What its steps are held to.
    pins: StepPins,
    /// What it has consumed so far.
    inputs: RunInputs,
    has_used_origin: bool,
    /// The entries that it saves never leave this machine.
    is_private: bool,
}

pub fn run(request: &Request) -> Result<CellResult> {
    let (runner, clock) = (request.runner, Instant::now());
    let tolerated = request.body()?.continue_on_error.as_ref().map(|flag| flag.flag(&request.context));
    let tolerated = tolerated.transpose().map_err(|fault| request.error(fault))?.unwrap_or(false);
    let lease = runner.store.lease()?;
    let (id, build) = (lease.begin_run()?, &request.cell.workflow.build);
    let mut counted = Ok(0);
    build.get_or_init(|| {
        counted =
            if request.repeat.is_none() { runner.store.count_build(&runner.plan.project.id) } else { Ok(0) };
        (id.clone(), *counted.as_ref().unwrap_or(&0))
    });
    counted?;
    let mut record = new_record(request, id);
    runner.report(Event::CellStarted(&record));

    let ended = announce_gaps(request)
        .and_then(|()| with_job(request, &lease, &mut record, Purpose::Run, |job| job.run_steps()));
    let result = match &ended {
        Ok(result) => *result,
        Err(Error::Interrupted) => Outcome::Cancelled,
        Err(error) => {
            record.error = Some(request.masker()?.mask(&error.to_string()));
            Outcome::Failure
        }
    };
    (record.result, record.duration_ms) = (Some(result), clock.elapsed().as_millis() as u64);
    let saved = lease.save_run(&record);
    match ended {
        Ok(_) | Err(Error::Interrupted) => saved?,
        Err(error) => return Err(error),
    }
    let failed_step =
        record.first_failure().and_then(|position| request.handle(position, &record.steps[position]));
    Ok(CellResult {
        cell: request.cell.cell.clone(),
        result,
        tolerated,
        record: Some(record),
        reason: None,
        failed_step,
        fault: None,
    })
}

fn new_record(request: &Request, id: RunId) -> RunRecord {
    let (cell, workflow) = (&request.cell.cell, &request.cell.workflow);
    RunRecord {
        format: RunRecord::FORMAT,
        build: workflow.build.get().map_or(&id, |(first, _)| first).clone(),
        id,
        project: request.runner.plan.project.id.clone(),
        workflow: workflow.file.path.clone(),
        job: cell.job.clone(),
        cell: cell.id.to_string(),
        name: cell.name.clone(),
        matrix: serde_json::to_value(&cell.matrix).unwrap_or_default(),
        event: workflow.trigger.name.clone(),
        git_ref: workflow.trigger.git_ref.clone(),
        sha: request.source.revision.sha.clone(),
        started: Timestamp::now(),
        duration_ms: 0,
        result: None,
        error: None,
        base: request.base().to_string(),
        layers: Vec::new(),
        rootfs: None,
        outputs: Default::default(),
        artifacts: Default::default(),
        steps: Vec::new(),
        trees: Vec::new(),
        is_replayable: false,
        repeats: request.repeat.map(|repeat| repeat.relation()),
        imported: None,
        is_foreign: request.repeat.is_some_and(|repeat| repeat.of.record.is_foreign),
    }
}

/// Starts the cell, lets `work` run its steps, and keeps what came of that. If a step cannot install what it
/// asks for because of some pins, all that begins again without them.
fn with_job<T>(
    request: &Request,
    lease: &Lease,
    record: &mut RunRecord,
    purpose: Purpose,
    mut work: impl FnMut(&mut Job) -> Result<T>,
) -> Result<T> {
    let (blank, mut released) = (record.clone(), BTreeSet::new());
    if request.repeat.is_none() {
        lease.read_as(&record.project, &record.cell, request.cache_scopes());
    }
    loop {
        let (actions, spec) = Actions::fetch_ahead(request, lease);
        let mut environment = machine::environment(request, lease, &spec)?;
        let pins = network::pins(request).without(|name| released.contains(name));
        let (recorder, host_files) = network::prepare(request, lease, &mut environment, &pins)?;
        let attempt = || {
            let mut job = Job::start(
                request,
                lease,
                record,
                purpose,
                (environment, host_files),
                recorder.as_ref(),
                pins,
            )?;
            job.actions = actions;
            let ended = job.enter().and_then(|()| work(&mut job));
            Result::<_>::Ok((ended, job.into_kept()))
        };
        let (ended, kept) = match &recorder {
            Some(recorder) => recorder.serve_during(attempt),
            None => attempt(),
        }?;
        let kept = kept.and_then(|kept| {
            kept.finish(request, lease, record, recorder.as_ref(), ended.is_ok().then_some(&released))
        });
        match ended {
            Err(Error::Unfit(names)) => {
                let note = format!("{}, so the cell starts again without them", Error::Unfit(names.clone()));
                request.runner.report(Event::Note(&note));
                released.extend(names);
                *record = blank.clone();
                (purpose == Purpose::Run).then(|| lease.clear_run(&record.id)).transpose()?;
            }
            ended => return ended.and_then(|ended| kept.map(|()| ended)),
        }
    }
}

/// Says before the first step what will not be as on GitHub.
fn announce_gaps(request: &Request) -> Result<()> {
    let (runner, body) = (request.runner, request.body()?);
    let (labels, base) = (&request.cell.cell.runs_on, request.base());
    if request.declared.spec.base.is_none() {
        let ubuntu = repro_envs::Base::for_labels(labels).as_ubuntu();
        let note = format!(
            "{base} stands in for {}. For Ubuntu itself, put `base = \"{ubuntu}\"` under [[env]] in repro.toml",
            labels.join(", ")
        );
        runner.report(Event::Note(&note));
    }
    if runner.options.network.is_hosts {
        runner.report(Event::Note(
            "on the host's network, steps are not pinned, and the run cannot be replayed",
        ));
    }
    for step in body.steps.iter().filter(|step| request.why_skipped(step).is_none()) {
        if let Some(Served::NeedsDocker) = request.served(step) {
            let gap = step::needs_docker(step);
            let hint = format!(
                "the step fails if it is reached: leave it out with --skip {}",
                request.quoted_name(step)
            );
            let warning = Diagnostic::warning(gap.span, gap.message).hint(hint);
            runner.report(Event::Diagnostic(request.cell.file(), &warning));
        }
    }
    let in_workflow = request.cell.workflow.model().env.iter().flat_map(|env| env.properties_of("secrets"));
    let named = in_workflow.chain(body.secrets.iter().cloned()).map(|name| name.value.to_uppercase());
    let missing: indexmap::IndexSet<String> = named
        .filter(|name| {
            request.secrets().get(name).is_none_or(str::is_empty)
                && runner.options.secrets.get(name).is_none()
        })
        .collect();
    for name in missing {
        runner.report(Event::Warning(&format!("the secret {name} is empty: pass --secret {name} to set it")));
    }
    Ok(())
}

impl<'a> Job<'a> {
    fn start(
        request: &'a Request,
        lease: &'a Lease,
        record: &'a mut RunRecord,
        purpose: Purpose,
        (environment, host_files): (Environment<'a>, PathBuf),
        recorder: Option<&'a Recorder<'a>>,
        pins: StepPins,
    ) -> Result<Self> {
        let runner = request.runner;
        let masker = request.masker()?;
        let fault = |diagnostic| request.error(masked(diagnostic, &masker));
        let mut state = State::new(request).map_err(fault)?;
        let minutes =
            request.body()?.timeout_minutes.as_ref().map(|minutes| minutes.number(&request.context));
        let minutes = minutes.transpose().map_err(fault)?;

        state.add_environment(environment.variables.clone(), &environment.path);
        let machine = Machine::start(request, lease, &environment, host_files, state.workspace())?;
        runner.report(Event::EnvironmentReady);
        let mut log = Log::new(
            masker,
            runner.reporter,
            (purpose == Purpose::Run).then(|| (runner.store, record.id.clone())),
        );
        log.matchers.workspace = state.workspace().into();
        let (actions, toolkit, parts, background, detached, setting_up) = Default::default();
        let limits = Limits::for_job(runner.interrupt, minutes);
        let (posts, hashes, caches, inputs, has_used_origin) = Default::default();
        Ok(Self {
            request,
            purpose,
            lease,
            record,
            environment,
            machine,
            log,
            state,
            limits,
            posts,
            actions,
            toolkit,
            parts,
            background,
            detached,
            setting_up,
            hashes,
            caches,
            recorder,
            pins,
            inputs,
            has_used_origin,
            is_private: request.is_private(),
        })
    }

    /// Makes the job ready for its first step.
    fn enter(&mut self) -> Result<()> {
        self.attach_recorder()?;
        self.note_layers();
        match self.request.repeat.and_then(|repeat| repeat.resumed.as_ref()) {
            Some(resumed) => self.resume(resumed),
            None => self.activate(),
        }
    }

    /// Runs the steps from where the job stands, up to that position.
    fn run_until(&mut self, end: usize) -> Result<()> {
        let steps = &self.request.body()?.steps;
        let mut due = steps.iter().enumerate().take(end).skip(self.record.steps.len());
        due.clone().try_for_each(|(position, step)| self.run_pre_scripts(position, step))?;
        due.try_for_each(|(_, step)| self.step(step))
    }

    fn note_layers(&mut self) {
        self.record.layers = self.environment.layers.iter().map(|layer| layer.id).collect();
        self.record.rootfs = Some(RootfsId::of(&self.record.layers));
    }

    /// Runs the activation scripts of `repro.toml`'s conda packages, and keeps the variables that they set.
    fn activate(&mut self) -> Result<()> {
        let hooks = self.environment.declared.as_ref().map(|prefix| format!("{prefix}/etc/conda/activate.d"));
        let Some(hooks) = hooks.filter(|hooks| self.machine.sandbox.files().metadata(hooks.as_ref()).is_ok())
        else {
            return Ok(());
        };
        let script = format!("for hook in {hooks}/*.sh; do [ ! -f \"$hook\" ] || . \"$hook\"; done");
        let env = self.state.env_with(Vec::new());
        let changed = self.variables_after(&script, &env, self.limits, &mut effects::Effects::new(0))?;
        self.state.add_environment(changed.unwrap_or_default(), &[]);
        Ok(())
    }

    fn run_steps(&mut self) -> Result<Outcome> {
        let body = self.request.body()?;
        self.run_until(body.steps.len())?;
        self.join_the_rest()?;
        while let Some(post) = self.posts.pop() {
            self.post_step(post)?;
        }
        match body.outputs.as_ref().map(|outputs| outputs.pairs(&self.state.context())).transpose() {
            Ok(outputs) => self.keep_outputs(outputs.unwrap_or_default()),
            Err(fault) => {
                self.record.error = Some(self.report_fault(fault));
                self.state.status = Status::Failure;
            }
        }
        self.record.error = self.record.error.take().or(self.limits.timeout_message());
        self.machine.shut_down(&mut self.log)?;
        self.record.is_replayable = self.recorder.is_some();
        Ok(match self.state.status {
            Status::Success | Status::Skipped => Outcome::Success,
            Status::Failure => Outcome::Failure,
            Status::Cancelled => Outcome::Cancelled,
        })
    }

    fn keep_outputs(&mut self, outputs: Vec<(String, String)>) {
        for (name, value) in outputs {
            if self.log.masker.mask(&value) == value {
                self.record.outputs.insert(name, value);
            } else {
                self.request
                    .runner
                    .report(Event::Warning(&format!("the output `{name}` holds a secret, and is dropped")));
            }
        }
    }

    /// The workflow, or the action, that the current step is written in.
    fn file(&self) -> &Arc<WorkflowFile> {
        self.state.scopes.last().map_or(self.request.cell.file(), |scope| &scope.file)
    }

    /// Shows a fault in that file's text, and returns its message.
    fn report_fault(&self, fault: Diagnostic) -> String {
        self.report_fault_in(self.file(), fault)
    }

    fn report_fault_in(&self, file: &WorkflowFile, fault: Diagnostic) -> String {
        let fault = masked(fault, &self.log.masker);
        self.request.runner.report(Event::Diagnostic(file, &fault));
        fault.message
    }
}

fn masked(diagnostic: Diagnostic, masker: &Masker) -> Diagnostic {
    Diagnostic { message: masker.mask(&diagnostic.message), ..diagnostic }
}
