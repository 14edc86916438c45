//! Serves a built-in action, by handing each of its requests to the part that it concerns.

use std::path::{Path, PathBuf};

use repro_builtins::{
    ActionContext, ActionInputs, AvailableArtifact, CacheQuery, CheckoutRequest, Collector, JobServices,
    JobSettings, Passed, Upload, Withheld,
};
use repro_cache::{Artifact, Screen, Tree};
use repro_containers::{Build, BuiltImage, Login};
use repro_core::{RequestSite, StepError, StepResult};
use repro_envs::{Base, Environment};
use repro_model::{TestReport, TestResult};
use repro_sandbox::{Access, Files};

use super::Worker;
use crate::artifacts::Artifacts;
use crate::checkout;
use crate::handler::StepContext;
use crate::state::Variables;

/// Gives the index of a checkout the times of its files. The folder is the argument.
const REFRESH_INDEX: &str =
    r#"cd ~/"$1"; git update-index -q --ignore-submodules --refresh > /dev/null 2>&1 || true"#;

struct Services<'s, 'a> {
    worker: &'s mut Worker<'a>,
    step: StepContext<'s, 'a>,
    /// The step's `env` context.
    env: &'s Variables,
}

impl<'a> Worker<'a> {
    pub(super) fn serve_action(
        &mut self,
        inputs: &ActionInputs,
        env: &Variables,
        work: &mut dyn FnMut(&mut ActionContext) -> StepResult,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult {
        let job = self.job;
        let declared = &job.spec.declared;
        let environment = &self.machine.environment;
        let settings = &JobSettings {
            workspace: step.state.workspace().into(),
            started: job.run.started,
            as_of: job.host.pins.as_of(),
            base: if environment.image.is_some() {
                Base::for_labels(&job.spec.cell.runs_on, declared.spec.latest)
            } else {
                environment.base
            },
            runner: environment.runner_image(),
            cuda: environment.cuda.clone(),
            channels: declared.spec.channels.clone(),
            replace: declared.replace.clone(),
            allows_writes: job.host.network.allow_writes,
            takes_newest: job.spec.pins.is_newest(),
            is_format_1: job.spec.is_format_1(),
        };
        let limits = step.limits;
        let services = &mut Services { worker: self, step: step.reborrow(), env };
        work(&mut ActionContext { inputs, settings, lease: job.lease, limits, job: services })
    }
}

impl<'a> Services<'_, 'a> {
    fn artifact_part(&mut self) -> Artifacts<'_, 'a> {
        Artifacts { job: self.worker.job, step: self.step.reborrow() }
    }
}

impl JobServices for Services<'_, '_> {
    fn files(&self) -> &Files {
        self.worker.machine.files()
    }

    fn check_access(&self, access: Access, paths: &[PathBuf]) -> StepResult {
        self.worker
            .machine
            .rights()
            .check(access, paths)
            .map_err(|cause| StepError::failed(cause.to_string()))
    }

    fn hand_over(&self, folder: &Path, tree: &Tree) -> StepResult {
        let paths = tree.entries().iter().map(|entry| &*entry.path);
        Ok(self.worker.machine.rights().hand_over(folder, paths.chain([Path::new("")]))?)
    }

    fn screen(&self) -> Screen {
        self.step.log.masker.screen()
    }

    fn variable(&self, name: &str) -> Option<String> {
        let earlier = || self.step.state.variables(self.env).swap_remove(name);
        self.step.effects.env.get(name).cloned().or_else(earlier).filter(|value| !value.is_empty())
    }

    fn github(&self, property: &str) -> String {
        self.step.state.github(property)
    }

    fn hash_files(&self, patterns: &str) -> StepResult<String> {
        let state = self.step.state;
        state.hashes.hash(self.files(), state.workspace(), &[patterns.into()]).map_err(StepError::Failed)
    }

    fn print(&mut self, line: &str) -> StepResult {
        self.step.print(line)
    }

    fn warn(&mut self, message: &str) -> StepResult {
        self.step.warn(message)
    }

    fn pass_on(&mut self, value: Passed) -> StepResult {
        let effects = &mut self.step.effects;
        let passed = match value {
            Passed::Variable { name, value } => effects.set("env", name, value),
            Passed::Output { name, value } => effects.set("output", name, value),
            Passed::Path(folder) => effects.set("path", "", folder),
        };
        passed.map_err(StepError::Failed)
    }

    fn add_test(&mut self, test: TestResult) {
        self.step.effects.add_test(test, self.step.log);
    }

    fn close_tests(&mut self) -> StepResult<TestReport> {
        Ok(self.step.effects.close_tests(self.step.log)?)
    }

    fn run(&mut self, arguments: Vec<String>) -> StepResult {
        let state = self.step.state;
        let command = self.worker.machine.command(state, arguments, state.workspace(), self.env);
        self.worker.run_process(&command.into(), &mut self.step)
    }

    fn keep_variables_of(&mut self, script: &str) -> StepResult {
        let changed = self.worker.variables_after(script, self.env, &mut self.step)?;
        let before = self.step.state.variables(self.env);
        for (name, value) in
            changed.ok_or_else(|| StepError::failed("the environment could not be activated"))?
        {
            if name == "PATH" {
                // Each folder goes to the front, so the last one is added first.
                let mut added = value
                    .rsplit(':')
                    .filter(|folder| !before["PATH"].split(':').any(|known| known == *folder));
                added.try_for_each(|folder| self.pass_on(Passed::Path(folder)))?;
            } else {
                self.pass_on(Passed::Variable { name: &name, value: &value })?;
            }
        }
        Ok(())
    }

    fn add_layers(
        &mut self,
        sites: &[RequestSite],
        add: &mut dyn FnMut(&mut Environment) -> repro_envs::Result<()>,
    ) -> StepResult {
        self.worker.add_layers(sites, add, self.step.record)
    }

    fn check_out(&mut self, request: &CheckoutRequest) -> StepResult {
        let folder = [Path::new(repro_core::HOME).join(&request.destination)];
        self.check_access(if request.is_clean { Access::Empty } else { Access::Create }, &folder)?;
        let checkout = checkout::check_out(self.worker.job, &self.worker.machine, request, &mut self.step)?;
        self.worker.step_cache.note_checkout();
        self.pass_on(Passed::Output { name: "ref", value: &checkout.git_ref })?;
        self.pass_on(Passed::Output { name: "commit", value: &checkout.commit })?;
        if checkout.needs_refresh && self.files().metadata("/bin/sh".as_ref()).is_ok() {
            self.run(
                ["sh", "-ec", REFRESH_INDEX, "action", &request.destination.to_string_lossy()]
                    .map(String::from)
                    .into(),
            )?;
        }
        Ok(())
    }

    fn restore_cache(&mut self, query: &CacheQuery, lookup_only: bool) -> StepResult<Option<String>> {
        // An entry would take the place of newer files.
        if self.worker.job.is_continued() {
            return self.step.print("Nothing is restored over kept files").map(|()| None);
        }
        self.worker.caches.restore(query, lookup_only, &self.worker.machine, &mut self.step)
    }

    fn save_cache(&mut self, query: &CacheQuery) -> StepResult {
        self.worker.caches.save(query, &self.worker.machine, &mut self.step)
    }

    fn artifacts(&mut self, run_id: Option<u32>) -> StepResult<Vec<AvailableArtifact>> {
        self.artifact_part().list(run_id)
    }

    fn open_artifact(&mut self, artifact: &AvailableArtifact) -> StepResult<(Tree, Withheld)> {
        if let Some(kept) = self.worker.job.kept {
            kept.state().ledger.steps.outdate_after((self.step.effects.step, self.step.effects.part));
        }
        self.artifact_part().open(artifact)
    }

    fn publish_artifact(&mut self, upload: Upload) -> StepResult<Option<Artifact>> {
        self.artifact_part().publish(upload)
    }

    fn delete_artifact(&mut self, artifact: &AvailableArtifact) -> StepResult {
        self.artifact_part().delete(artifact)
    }

    fn artifact_name(&self, name: &str) -> String {
        self.step.log.masker.disguise(name)
    }

    fn withheld(&self, collector: &Collector) -> Withheld {
        collector.finish(self.step.log.masker.given())
    }

    fn build_image(&mut self, build: Build) -> StepResult<BuiltImage> {
        let tags = build.tags.clone();
        let outputs = build.outputs.clone();
        let limits = self.step.limits;
        let image = self.worker.build_image(build, &mut self.step)?;
        let (docker, mut context) = self.worker.docker(&mut self.step);
        docker.containers.finish_build(image, &tags, &outputs, &mut context.site(), &limits)
    }

    fn log_in(&mut self, registry: &str, login: Login) {
        self.worker.docker.containers.images.log_in(registry, login);
    }
}
