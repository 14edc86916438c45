//! Runs a piece of work among kept files, or skips it if they have its result, and takes down what it depends on.

mod observe;

use std::time::Instant;

use repro_builtins::{ActionInputs, Role};
use repro_core::{Error, Interrupt, Limits, Result, StepError, StepResult};
use repro_model::{Digest, Outcome};
use repro_sandbox::{Command, Files, Signal};
use repro_workflow::expr::Status;

use super::Worker;
use crate::handler::{Script, StepContext};
use crate::keep::{KeptFiles, KeptStep, PassedOn, Present, Verdict, Work, WorkKind, afresh};
use crate::state::Variables;
use crate::step_cache::{Ground, is_fleeting};

/// These programs may judge a file by its time without ever opening it. They have little to do if nothing has changed.
const BUILD_TOOLS: [&str; 12] = [
    "--build",
    "./gradlew",
    "bazel",
    "build_ext",
    "cargo",
    "go",
    "gradle",
    "make",
    "meson",
    "mvn",
    "ninja",
    "scons",
];
/// How programs say that they have met their own earlier output, and how many of a step's last lines are searched.
const LEFTOVER_SIGNS: [&str; 2] = ["File exists", "already exists"];
const LAST_LINES: usize = 3;
/// How pip says that it has left a wheel out.
const STALE_WHEEL_SIGN: &str = "already installed with the same version as the provided wheel";

/// What a job has that is no file. Work that changes any of it must run every time.
#[derive(PartialEq)]
struct BeyondFiles {
    secrets: usize,
    matchers: usize,
    docker_calls: usize,
    alterations: usize,
    shared_memory: usize,
}

impl Present for Files {
    fn content(&self, path: &str) -> Option<Digest> {
        Some(Digest::of_reader(self.open(path.as_ref()).ok()?).ok()?.0)
    }

    fn has(&self, path: &str) -> bool {
        self.kind(path.as_ref()).is_ok()
    }
}

impl<'a> Worker<'a> {
    /// `run` runs the script with the command that it is given.
    pub(super) fn keep_script(
        &mut self,
        script: &Script,
        mut command: Command,
        step: &mut StepContext<'_, 'a>,
        run: impl FnOnce(&mut Self, Command, &mut StepContext<'_, 'a>) -> StepResult,
    ) -> StepResult {
        let Some(kept) = self.job.kept else { return run(self, command, step) };
        let mut work = work_of(&script.text, &command, script.env, step);
        match self.step_cache.ground_of(script, &command, &self.machine, step) {
            Some(Ground::Installs) => {
                work.kind = WorkKind::Install;
                work.follows_others = self.may_name_made_files(kept, script)?;
            }
            Some(Ground::Declared(inputs)) => {
                let hash =
                    step.state.hashes.hash(self.machine.files(), step.state.workspace(), &[inputs.into()]);
                step.state.hashes.unmatched.take();
                work.text += &hash.map_err(StepError::Failed)?;
            }
            None => {}
        }
        // pip would take a wheel that has been built again for the one that is installed, since the version is the same.
        if kept.is_continued() && may_name_wheels(&script.text) {
            command.env.push(("PIP_FORCE_REINSTALL".into(), "1".into()));
        }
        let builds = script.text.split_whitespace().any(|word| BUILD_TOOLS.contains(&word));
        self.keep_work(kept, work, builds, step, |worker, step| run(worker, command, step))
    }

    /// Does the same for a stage of a JavaScript or Docker action.
    pub(super) fn keep_stage(
        &mut self,
        command: &Command,
        step: &mut StepContext<'_, 'a>,
        run: impl FnOnce(&mut Self, &mut StepContext<'_, 'a>) -> StepResult,
    ) -> StepResult {
        let Some(kept) = self.job.kept else { return run(self, step) };
        let work = work_of("", command, &Variables::new(), step);
        self.keep_work(kept, work, false, step, run)
    }

    /// Does the same for a built-in action.
    pub(super) fn keep_built_in(
        &mut self,
        role: Role,
        inputs: &ActionInputs,
        step: &mut StepContext<'_, 'a>,
        run: impl FnOnce(&mut Self, &mut StepContext<'_, 'a>) -> StepResult,
    ) -> StepResult {
        let kind = match role {
            Role::Layers => Some(WorkKind::Layers),
            Role::Checkout | Role::Restore => Some(WorkKind::Fetch),
            Role::Images | Role::Other => None,
        };
        let Some((kept, kind)) = self.job.kept.zip(kind) else { return run(self, step) };
        let text = Digest::of(format!("{:?}", inputs.given())).hex();
        let work = Work { place: (step.effects.step, step.effects.part), kind, text, ..Work::default() };
        self.keep_work(kept, work, false, step, |worker, step| {
            if kind != WorkKind::Layers {
                return run(worker, step);
            }
            // Here it is repro itself that reads the project's files, such as `environment.yml`.
            worker.watcher.begin_script(&worker.machine.home);
            let ended = run(worker, step);
            worker.watcher.end_script();
            ended
        })
    }

    fn keep_work(
        &mut self,
        kept: &KeptFiles,
        work: Work,
        builds: bool,
        step: &mut StepContext<'_, 'a>,
        run: impl FnOnce(&mut Self, &mut StepContext<'_, 'a>) -> StepResult,
    ) -> StepResult {
        let name = format!("step {}", work.place.0 + 1);
        let start_afresh =
            |cause: &str| StepError::Fatal(Error::StartAgain(afresh(&format!("{name} {cause}"))));
        let mut state = kept.state();
        if state.is_continued {
            let is_skipped = |position: usize| {
                step.record.steps.get(position).is_some_and(|it| it.outcome == Outcome::Skipped)
            };
            let left_out = state.ledger.steps.left_out(kept.first_test, is_skipped);
            // After a failure, steps are skipped in any case.
            if let Some(position) = left_out.filter(|_| step.state.status == Status::Success) {
                let cause = format!("step {} has left files, and is skipped now", position + 1);
                return Err(Error::StartAgain(afresh(&cause)).into());
            }
            match state.ledger.steps.judge(&work, kept.first_test, self.machine.files()) {
                Verdict::Skip(result) => return self.skip(result, step),
                Verdict::Afresh(cause) => return Err(start_afresh(&cause)),
                Verdict::Run => {}
            }
        }
        let earlier = state.ledger.steps.get(work.place).filter(|_| state.is_continued);
        let has_run_before = earlier.is_some();
        let may_meet_leftovers = earlier.is_some_and(|earlier| !earlier.fakes_leftovers);
        if work.kind != WorkKind::Fetch {
            state.ledger.steps.outdate_after(work.place);
        }
        drop(state);

        let before = self.beyond_files(step)?;
        let services = self.machine.services();
        let answered = self.job.recorder.map(|recorder| recorder.answered());
        let own_checkouts = kept.state().own_checkouts;
        let clock = Instant::now();
        let ended = run(self, step);
        let duration_ms = step.effects.saved_ms.unwrap_or(clock.elapsed().as_millis() as u64);
        let output = step.log.tail();
        let has_signs = output.contains(STALE_WHEEL_SIGN)
            || matches!(ended, Err(StepError::Exited(_))) && shows_leftovers(&output);
        match &ended {
            _ if has_signs && may_meet_leftovers => {
                return Err(start_afresh("has met what it made in an earlier run"));
            }
            // A build tool removes a half-written file when it is interrupted, but an installer or a killed process does not.
            Err(StepError::Stopped(_))
                if work.kind != WorkKind::Ordinary
                    || step.effects.exit_code == Some(128 + Signal::SIGKILL as i32) =>
            {
                kept.state().ledger.obstacle = Some(format!("{name} was cut short"));
            }
            _ => {}
        }

        let mut result = KeptStep {
            work,
            duration_ms,
            fakes_leftovers: has_signs && !has_run_before,
            ..KeptStep::default()
        };
        result.services =
            self.machine.services().into_iter().filter(|unit| !services.contains(unit)).collect();
        // The processes of services are no obstacle, since a service can be started again.
        let may_have_processes = self.machine.sandbox.is_busy()? && self.machine.services().is_empty();
        let is_own_checkout = kept.state().own_checkouts > own_checkouts;
        let is_lasting =
            !may_have_processes && !step.effects.is_detached && self.beyond_files(step)? == before;
        let is_exempt = result.work.kind == WorkKind::Layers || result.work.kind == WorkKind::Fetch;
        // The containers of `services` and the volumes start empty, and any step but an install may have filled them.
        let spec = self.job.spec;
        let has_containers =
            !spec.services.is_empty() || spec.container.as_ref().is_some_and(|it| !it.volumes.is_empty());
        let is_lasting = is_lasting && (!has_containers || result.work.kind == WorkKind::Install);
        result.is_current = ended.is_ok() && !is_own_checkout && (is_lasting || is_exempt);
        result.has_fetched = self.job.recorder.map(|recorder| recorder.answered()) != answered;
        result.has_installed = result.has_fetched && result.work.kind == WorkKind::Ordinary;
        if result.is_current {
            let effects = &step.effects;
            result.passed_on = PassedOn {
                env: effects.env.clone(),
                path: effects.path.clone(),
                outputs: effects.outputs.clone(),
                state: effects.state.clone(),
            };
            // The ledger must not hold a value that the job has masked.
            let written = serde_json::to_string(&result.passed_on).unwrap_or_default();
            if step.log.masker.screen().finds(&written) {
                result = KeptStep { is_current: false, passed_on: PassedOn::default(), ..result };
            }
        }
        if result.work.kind != WorkKind::Fetch {
            self.observe(kept, &mut result, builds)?;
        }
        kept.state().ledger.steps.record(result);
        ended
    }

    fn skip(&mut self, result: &KeptStep, step: &mut StepContext<'_, 'a>) -> StepResult {
        let PassedOn { env, path, outputs, state } = result.passed_on.clone();
        let effects = &mut *step.effects;
        effects.env = env;
        effects.path = path;
        effects.outputs = outputs;
        effects.state = state;
        effects.saved_ms = Some(result.duration_ms);
        step.print("Kept: nothing that it depends on has changed")?;
        self.machine.control_services("start", &result.services, step.limits)
    }

    fn beyond_files(&self, step: &StepContext) -> Result<BeyondFiles> {
        Ok(BeyondFiles {
            secrets: step.log.masker.size(),
            matchers: step.log.matchers.count(),
            docker_calls: self.docker.calls(),
            alterations: self.machine.sandbox.alterations()?.len(),
            shared_memory: self.machine.files().list("/dev/shm".as_ref())?.len(),
        })
    }

    /// A shell is about to open in the place of the step at this position.
    pub fn note_shell(&self, position: usize) -> Result<()> {
        self.job.kept.map_or(Ok(()), |kept| kept.note_shell(self.job.lease, &self.machine.home, position))
    }

    /// Stops the system services among kept files, so that they leave their data whole.
    pub fn stop_kept_services(&mut self) {
        let Some(kept) = self.job.kept else { return };
        // The job's own limits may have run out.
        let unlimited = Interrupt::default();
        let services = self.machine.services();
        if self.machine.control_services("stop", &services, Limits::for_job(&unlimited, Some(1.0))).is_err() {
            kept.state().ledger.obstacle = Some("a system service could not be stopped".into());
        }
    }
}

/// Describes a command as ordinary work. A variable that differs in each run counts only if the script names it.
fn work_of(script: &str, command: &Command, own: &Variables, step: &StepContext) -> Work {
    let counts = |(name, _): &&(String, String)| {
        !is_fleeting(name, own) && !name.starts_with("ACTIONS_") || script.contains(name)
    };
    let variables: Vec<_> = command.env.iter().filter(counts).collect();
    Work {
        place: (step.effects.step, step.effects.part),
        kind: WorkKind::Ordinary,
        text: Digest::of(format!("{:?}", (script, &command.arguments, &command.directory))).hex(),
        variables: Digest::of(format!("{variables:?}")).hex(),
        follows_others: true,
    }
}

fn may_name_wheels(script: &str) -> bool {
    let has_local_links =
        (script.contains("--find-links") || script.contains(" -f ")) && !script.contains("://");
    script.contains("pip") && (script.contains(".whl") || script.contains("dist/") || has_local_links)
}

fn shows_leftovers(output: &str) -> bool {
    output.lines().rev().take(LAST_LINES).any(|line| LEFTOVER_SIGNS.iter().any(|sign| line.contains(sign)))
}
