//! Steps whose results are stored, and taken instead of running them again.
//!
//! A step is stored if it only installs packages, or if `repro.toml` names it. `key` has what its result is known to depend
//! on beforehand, `observed` adds the files that it opened, and `effect` takes down what it did. A later run finds a result
//! by the first part, and `lookup` checks the files that it lists. Results get their `names` when the job ends, since only
//! then is every secret known.

mod effect;
mod installs;
mod key;
mod lookup;
mod names;
mod observed;
mod survey;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use jiff::Timestamp;
use repro_cache::Mtime;
use repro_core::{StepError, StepResult};
use repro_model::{Digest, Facts, StepPins, StoredStep};
use repro_recorder::{Live, Recorder};
use repro_sandbox::Command;

use self::effect::Listing;
use self::key::Key;
pub use self::key::{Ground, is_fleeting};
use self::lookup::Lookup;
use self::names::Names;
pub use self::names::UnpublishedStep;
pub use self::observed::module_of;
use crate::caches::{READ, WRITE_ONLY};
use crate::context::JobContext;
use crate::handler::{Script, StepContext};
use crate::machine::Machine;
use crate::watch::Watch;

/// Each stored step adds two folders to the overlay, which takes about 80.
const MAX_STACK: usize = 64;

/// How apt, pip, uv and conda begin a line about a failure that a script may have gone on after.
const COMPLAINTS: [&str; 7] = [
    "\nE: ",
    "\nW: Failed",
    "\nERROR: ",
    "\nerror: ",
    "\nCondaError",
    "NotFoundError",
    ": command not found",
];

pub struct StepCache<'a> {
    job: JobContext<'a>,
    history: History,
    pub unpublished: Vec<UnpublishedStep>,
    /// Whether a step has drawn from the pool. No later result is then what a run by itself would have made.
    pub had_head_start: bool,
    /// The sources that the last reused step had opened when it ran.
    pub opened_by_reused: Option<BTreeSet<PathBuf>>,
}

/// What has happened in the job so far that bears on a key.
#[derive(Default)]
struct History {
    /// When the last checkout ended.
    checked_out: Option<Mtime>,
    /// The name and the layer of each result so far.
    below: Vec<(String, Digest)>,
    /// The folders of the results that this job made.
    uppers: Vec<PathBuf>,
}

/// What the step cache needs of the job's other parts.
pub struct Surroundings<'s, 'a> {
    pub machine: &'s mut Machine<'a>,
    pub watch: Watch,
    pub pins: &'s StepPins,
    pub has_background: bool,
    pub docker_calls: usize,
    /// What the job stores never leaves this machine.
    pub is_private: bool,
    pub step_began: SystemTime,
}

/// Reads the job's files, to work out a key or what a step has done. It changes nothing in the sandbox.
struct Inspector<'s, 'a> {
    job: JobContext<'a>,
    machine: &'s Machine<'a>,
    workspace: &'s Path,
    history: &'s History,
}

pub enum Decision {
    Run,
    /// The step's stored result is in place.
    Reused,
    /// The step must run, and [`StepCache::after`] be told how that ended.
    RunAndStore(Box<Attempt>),
}

/// How the job stood before a step whose result is to be stored.
pub struct Attempt {
    key: Key,
    is_declared: bool,
    has_head_start: bool,
    files: Listing,
    counts: Counts,
    /// How many requests the recorder had answered, and what it had met.
    answered: usize,
    met: StepPins,
    clock: Instant,
    began: SystemTime,
}

/// What a step did beyond its files and its effects.
struct StoredResult {
    met: StepPins,
    duration_ms: u64,
    services: Vec<String>,
}

/// A step that changes one of these has an effect that no stored result could repeat.
#[derive(PartialEq)]
struct Counts {
    secrets: usize,
    matchers: usize,
    docker_calls: usize,
}

impl Surroundings<'_, '_> {
    fn counts(&self, step: &StepContext) -> Counts {
        Counts {
            secrets: step.log.masker.size(),
            matchers: step.log.matchers.count(),
            docker_calls: self.docker_calls,
        }
    }

    /// Whether more than files would have to be kept.
    fn is_restless(&self) -> bool {
        let shared_memory = self.machine.files().list("/dev/shm".as_ref());
        self.has_background
            || !shared_memory.is_ok_and(|all| all.is_empty())
            || self.machine.is_busy().unwrap_or(true)
    }

    /// Names something that root has set up, and that a restart of the sandbox would undo.
    fn alteration(&self) -> Option<String> {
        self.machine.sandbox.alterations().ok()?.into_iter().next()
    }

    /// What earlier steps of a composite action installed is about to lie in a lower layer, where it would be missed.
    fn note_earlier_parts(&self, step: &StepContext) {
        if !step.state.scopes.is_empty() {
            self.machine.note_installed(self.step_began);
        }
    }
}

impl<'a> StepCache<'a> {
    pub fn new(job: JobContext<'a>) -> Self {
        Self {
            job,
            history: History::default(),
            unpublished: Vec::new(),
            had_head_start: false,
            opened_by_reused: None,
        }
    }

    pub fn note_checkout(&mut self) {
        self.history.checked_out = Some(Timestamp::now().into());
    }

    fn inspector<'s>(&'s self, machine: &'s Machine<'a>, workspace: &'s Path) -> Inspector<'s, 'a> {
        Inspector { job: self.job, machine, workspace, history: &self.history }
    }

    fn has_mode(&self, mode: &str) -> bool {
        self.job.spec.cache.mode.as_deref() == Some(mode)
    }

    /// Decides whether a script has to run. If it has a result that holds, this puts that in place.
    pub fn before(
        &mut self,
        script: &Script,
        command: &Command,
        around: &mut Surroundings<'_, 'a>,
        step: &mut StepContext,
    ) -> StepResult<Decision> {
        if let Some(given) = self.job.inputs.given_step(&step.effects.tag()) {
            return self.reuse(given, script, around, step);
        }
        let Some(recorder) = self.job.recorder else { return Ok(Decision::Run) };
        let is_on = self.job.outputs.steps && !self.has_mode("none") && !self.job.is_continued();
        let Some(ground) = is_on.then(|| self.ground_of(script, command, around.machine, step)).flatten()
        else {
            return Ok(Decision::Run);
        };
        let _span = tracing::debug_span!("look up stored step").entered();
        let inspector = self.inspector(around.machine, step.state.workspace());
        // An install has nothing to do with the job's services, but any other step may leave its work in one.
        let may_use_services = matches!(ground, Ground::Declared(_)) && !self.job.spec.services.is_empty();
        let key = match self
            .obstacle(script, command, around, step)
            .or(may_use_services.then(|| "the job has `services`".into()))
        {
            Some(cause) => Err(cause),
            None => {
                inspector.key_of(ground, command, &script.text, script.env).map_err(|cause| cause.to_string())
            }
        };
        let key = match key {
            Ok(key) => key,
            Err(cause) => {
                step.print(&format!("This step is not stored, because {cause}"))?;
                return Ok(Decision::Run);
            }
        };
        for pattern in &key.unmatched {
            step.print(&format!("note: `{pattern}` in its `inputs` matches no file"))?;
        }
        if !self.has_mode(WRITE_ONLY) {
            match inspector.look_up(&identity(script, step), &key, around.pins, around.is_private)? {
                Lookup::Hit(stored) => {
                    self.donate(&key, &stored, true, step)?;
                    return self.reuse(*stored, script, around, step);
                }
                Lookup::Miss(Some(why)) => step.print(&format!("This step runs again, because {why}"))?,
                Lookup::Miss(None) => {}
            }
        }

        // Among kept files a job takes results, and stores none.
        if self.job.kept.is_some() {
            return Ok(Decision::Run);
        }

        around.note_earlier_parts(step);
        let is_declared = matches!(ground, Ground::Declared(_));
        let has_head_start = !is_declared && self.give_head_start(&key, script, around, step)?;
        let Ok(files) = effect::mark(around.machine) else { return Ok(Decision::Run) };
        let counts = around.counts(step);
        let answered = recorder.answered();
        // From here on the recorder has only what this step meets.
        let met = recorder.take_used_pins();
        recorder.take_live(&met);
        step.log.forget_tail();
        let attempt = Attempt {
            key,
            is_declared,
            has_head_start,
            files,
            counts,
            answered,
            met,
            clock: Instant::now(),
            began: SystemTime::now(),
        };
        Ok(Decision::RunAndStore(attempt.into()))
    }

    /// Puts in place what other runs' steps have installed of the pins. Returns whether there was any such thing.
    fn give_head_start(
        &mut self,
        key: &Key,
        script: &Script,
        around: &mut Surroundings,
        step: &mut StepContext,
    ) -> StepResult<bool> {
        let Some(access) = self.job.inputs.install_pool().filter(|access| access.may_draw) else {
            return Ok(false);
        };
        let Some(drawn) = access.pool.draw(self.job.lease, &key.place(step), around.pins)? else {
            return Ok(false);
        };
        effect::redo(self.job.lease, around.machine, &drawn, step.limits)?;
        self.history.below.push((script.step.written_name.clone(), drawn.root));
        self.had_head_start = true;
        step.print(&format!("{} of its packages are taken from earlier runs", drawn.met.pypi.len()))?;
        self.job.recorder.iter().for_each(|recorder| recorder.add_used_pins(drawn.met.clone()));
        Ok(true)
    }

    fn donate(&self, key: &Key, result: &StoredStep, is_whole: bool, step: &StepContext) -> StepResult {
        let Some(access) = self.job.inputs.install_pool().filter(|_| !result.is_renewed) else {
            return Ok(());
        };
        Ok(access.pool.add(self.job.lease, key.place(step), result, is_whole)?)
    }

    /// Why the step may be stored, if it may.
    pub fn ground_of(
        &self,
        script: &Script,
        command: &Command,
        machine: &Machine,
        step: &StepContext,
    ) -> Option<Ground<'a>> {
        if script.step.background {
            return None;
        }
        let declared = self.job.spec.stored_steps.iter().find(|declared| declared.is_about(script.step));
        if let Some(declared) = declared.filter(|_| step.state.scopes.is_empty()) {
            return Some(Ground::Declared(&declared.inputs));
        }
        let (shell, options) = command.arguments.split_first()?;
        let is_option = |word: &String| {
            word.starts_with('-') && !word.contains(['c', 'i'])
                || ["pipefail", "--noprofile", "--norc", "--login"].contains(&&**word)
        };
        let is_plain = ["bash", "sh"].contains(&shell.rsplit('/').next()?)
            && options.split_last()?.1.iter().all(is_option);
        let only_installs = || {
            installs::only_installs(&script.text, &command.env, command.directory.as_ref(), machine.files())
        };
        (is_plain && only_installs()).then_some(Ground::Installs)
    }

    /// Why the step cannot be stored this time, if that is known before it runs.
    fn obstacle(
        &self,
        script: &Script,
        command: &Command,
        around: &Surroundings,
        step: &StepContext,
    ) -> Option<String> {
        let screen = step.log.masker.screen();
        let has_volumes = self.job.spec.container.as_ref().is_some_and(|own| !own.volumes.is_empty());
        match command.env.iter().find(|(_, value)| screen.finds(value)) {
            Some((name, _)) => Some(format!("its variable {name} holds a secret")),
            None if screen.finds(&script.text) => Some("its script holds a secret".into()),
            None if let Some(service) = around.machine.services().first() => {
                Some(format!("{service} is running"))
            }
            None if around.is_restless() => Some("a background process or a container is running".into()),
            None if let Some(altered) = around.alteration() => {
                Some(format!("a step has changed the {altered}"))
            }
            None if has_volumes => Some("the container has volumes".into()),
            None if around.machine.stack().len() > MAX_STACK => {
                Some(format!("the root filesystem has more than {MAX_STACK} parts"))
            }
            None => None,
        }
    }

    fn reuse(
        &mut self,
        mut stored: StoredStep,
        script: &Script,
        around: &mut Surroundings,
        step: &mut StepContext,
    ) -> StepResult<Decision> {
        around.note_earlier_parts(step);
        effect::redo(self.job.lease, around.machine, &stored, step.limits)?;
        self.history.below.push((script.step.written_name.clone(), stored.root));
        if let Some(recorder) = self.job.recorder {
            recorder.add_used_pins(std::mem::take(&mut stored.met));
            recorder.add_exchanges(std::mem::take(&mut stored.exchanges));
        }
        self.opened_by_reused = Some(stored.opened.iter().map(PathBuf::from).collect());
        let effects = &mut *step.effects;
        effects.env.clone_from(&stored.env);
        effects.path.clone_from(&stored.path);
        effects.outputs.clone_from(&stored.outputs);
        effects.annotations.clone_from(&stored.annotations);
        effects.summary.clone_from(&stored.summary);
        effects.exit_code = Some(0);
        effects.saved_ms = Some(stored.duration_ms);
        let seconds = stored.duration_ms as f64 / 1000.0;
        step.print(&format!("Cached: its stored result is taken, which saves {seconds:.1} s"))?;
        // The record needs only what it takes to put the result in place again.
        let kept = StoredStep {
            key: Facts::new(),
            opened: Vec::new(),
            variables: Vec::new(),
            bodies: None,
            ..stored
        };
        step.consumed.reused.insert(step.effects.tag(), kept);
        Ok(Decision::Reused)
    }

    /// Takes down the result of a step that has run, unless that is in doubt. Returns how the step ended.
    pub fn after(
        &mut self,
        mut attempt: Attempt,
        ended: StepResult,
        script: &Script,
        around: &mut Surroundings<'_, 'a>,
        step: &mut StepContext,
    ) -> StepResult {
        let Some(recorder) = self.job.recorder else { return ended };
        if ended.is_ok() {
            around.machine.note_installed(attempt.began);
        }
        let duration_ms = attempt.clock.elapsed().as_millis() as u64;
        let met = recorder.met(&step.log.masker.screen());
        recorder.add_used_pins(std::mem::take(&mut attempt.met));
        if ended.is_err() || self.has_mode(READ) {
            return ended;
        }
        // Nothing has used the services that an install started, so nothing can tell that they pause.
        let services = if attempt.is_declared { Vec::new() } else { around.machine.services() };
        around.machine.control_services("stop", &services, step.limits)?;
        let result = StoredResult { met, duration_ms, services: services.clone() };
        self.store(attempt, result, recorder, script, around, step)?;
        around.machine.control_services("start", &services, step.limits)
    }

    fn store(
        &mut self,
        attempt: Attempt,
        StoredResult { met, duration_ms, services }: StoredResult,
        recorder: &Recorder,
        script: &Script,
        around: &mut Surroundings<'_, 'a>,
        step: &mut StepContext,
    ) -> StepResult {
        let _span = tracing::info_span!("store step").entered();
        let spec = self.job.spec;
        let taken = match doubt(&attempt, &met, recorder, around, step) {
            Some(cause) => Err(StepError::Failed(cause)),
            None => {
                let inspector = self.inspector(around.machine, step.state.workspace());
                inspector.take_down(attempt.files, &attempt.key, around.watch.opened_by_script(), step)
            }
        };
        let result = match taken {
            Ok(result) => {
                StoredStep { met, duration_ms, services, is_renewed: attempt.is_declared, ..result }
            }
            Err(StepError::Stopped(_)) => return Ok(()),
            Err(cause) => {
                return step.print(&format!("This step is not stored, because {}", cause.into_error()));
            }
        };
        self.history.below.push((script.step.written_name.clone(), result.root));
        self.history.uppers.push(around.machine.upper().into());
        self.donate(&attempt.key, &result, !attempt.has_head_start, step)?;
        if self.had_head_start {
            return Ok(around.machine.restart(None)?);
        }
        self.unpublished.push(UnpublishedStep {
            names: Names::new(
                &spec.project,
                &spec.cache.scopes[0],
                &identity(script, step),
                &attempt.key.facts,
                &result.key,
            ),
            step: result,
            exchanges: attempt.answered..recorder.answered(),
            screened: attempt.counts.secrets,
            is_private: around.is_private,
        });
        Ok(around.machine.restart(None)?)
    }
}

/// Identifies the step among all of the project's.
fn identity(script: &Script, step: &StepContext) -> String {
    let within_action = step.state.scopes.last().map(|_| script.step.span.start);
    format!("{:?}", (&step.record.cell, step.record.steps.len(), &script.step.id, within_action))
}

/// Why what a step left may not be all that it did, or not what it would do another time. It has `met` these.
fn doubt(
    attempt: &Attempt,
    met: &StepPins,
    recorder: &Recorder,
    around: &Surroundings,
    step: &StepContext,
) -> Option<String> {
    let printed = format!("\n{}", step.log.tail().replace("ERROR: pip's dependency resolver", ""));
    // Installers ask for optional files, such as a channel's notices.
    let live = recorder.take_live(met).into_iter().find(|live| attempt.is_declared || !live.is_absent);
    if around.is_restless() {
        Some("it left a process running".into())
    } else if let Some(altered) = around.alteration() {
        Some(format!("it changed the {altered}"))
    } else if let Some(unit) = repro_services::failed(around.machine.files()) {
        Some(format!("{unit} has failed"))
    } else if around.counts(step) != attempt.counts {
        Some("it masked a value, added a matcher or used Docker".into())
    } else if recorder.had_trouble_since(attempt.answered) {
        Some("one of its requests failed".into())
    } else if let Some(Live { url, .. }) = live {
        // A query may hold a token.
        Some(format!("no pin holds what {} answered", url.split('?').next().unwrap_or_default()))
    } else if !attempt.is_declared && COMPLAINTS.iter().any(|start| printed.contains(start)) {
        Some("it printed an error".into())
    } else {
        None
    }
}
