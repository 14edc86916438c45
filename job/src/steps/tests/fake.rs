//! A handler with no sandbox, and a job that runs on it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use repro_builtins::{ActionContext, ActionInputs, ActionLocation};
use repro_containers::Launch;
use repro_core::{Event, Interrupt, Limits, Log, Reporter, Result, SourceFile, StepError, StepResult};
use repro_model::{Outcome, RunRecord};
use repro_plan::JobSpec;
use repro_sandbox::{Command, Exit, Files};
use repro_workflow::expr::Context;
use repro_workflow::{Object, cells_of};
use serde_json::json;

use crate::effects::Effects;
use crate::handler::{Handler, Program, Script, Stage, StartedServices, StepContext};
use crate::state::{JobState, Variables};
use crate::steps::StepRunner;

/// Runs scripts of a tiny language, whose commands are joined by `;`.
///
/// | Command | Does |
/// |---|---|
/// | `exit` | Fails |
/// | `cancel` | Cancels the job, as Ctrl-C does |
/// | `env`, `output` or `state` with `NAME=VALUE`, and `path FOLDER` | Writes to that `GITHUB_*` file |
/// | `$NAME` | Says the variable |
/// | Anything else | Says itself |
pub struct FakeHandler<'a> {
    files: Files,
    interrupt: &'a Interrupt,
    said: Vec<String>,
    /// The background steps: the effects of each, and whether it will have failed.
    detached: Vec<Effects>,
    failing: Vec<usize>,
}

impl FakeHandler<'_> {
    fn interpret(&mut self, text: &str, variables: &Variables, effects: &mut Effects) -> StepResult {
        for command in text.split(';').map(str::trim) {
            match command.split_once(' ').unwrap_or((command, "")) {
                ("exit", _) => return Err(StepError::Exited(Exit::Code(1))),
                ("cancel", _) => self.interrupt.cancel(),
                ("path", folder) => effects.set("path", "", folder).unwrap(),
                (file @ ("env" | "output" | "state"), pair) => {
                    let (name, value) = pair.split_once('=').unwrap();
                    effects.set(file, name, value).unwrap();
                }
                _ => match command.strip_prefix('$') {
                    Some(name) => self.said.push(variables.get(name).map_or("unset", String::as_str).into()),
                    None => self.said.push(command.into()),
                },
            }
        }
        Ok(())
    }
}

impl<'a> Handler<'a> for FakeHandler<'a> {
    fn files(&self) -> &Files {
        &self.files
    }

    fn begin_step(&mut self, _: usize, _: &RunRecord) -> Result<()> {
        Ok(())
    }

    fn begin_pre(&mut self, _: usize) {}

    fn end_step(&mut self, _: bool, _: &mut StepContext<'_, 'a>) -> Result<()> {
        Ok(())
    }

    fn run_script(&mut self, script: &Script, step: &mut StepContext<'_, 'a>) -> StepResult {
        let ended = self.interpret(&script.text, &step.state.variables(script.env), step.effects);
        if !script.is_background {
            return ended;
        }
        step.effects.is_detached = true;
        self.failing.extend(ended.err().map(|_| step.effects.step));
        Ok(())
    }

    fn run_built_in(
        &mut self,
        _: repro_builtins::Role,
        _: &ActionInputs,
        _: &Variables,
        _: &mut dyn FnMut(&mut ActionContext) -> StepResult,
        _: &mut StepContext<'_, 'a>,
    ) -> StepResult {
        self.said.push("built in".into());
        Ok(())
    }

    /// All repositories share the workspace, so `own/repository/NAME@v1` is the action in the folder `NAME`.
    fn action_root(&mut self, _: &ActionLocation, step: &mut StepContext<'_, 'a>) -> StepResult<PathBuf> {
        Ok(step.state.workspace().into())
    }

    fn lacks_action(&self, _: &ActionLocation) -> bool {
        false
    }

    /// The name of a JavaScript action's file is its script.
    fn prepare_stage(&mut self, stage: Stage, _: &mut StepContext<'_, 'a>) -> StepResult<Launch> {
        let Program::Node { script, .. } = stage.program else { panic!("only JavaScript actions are faked") };
        let arguments = vec![script.file_name().unwrap().to_string_lossy().into()];
        let env = stage.env.into_iter().chain(stage.own).collect();
        Ok(Command { arguments, env, directory: String::new(), user: None, ..Command::default() }.into())
    }

    fn launch(
        &mut self,
        Launch { command, .. }: &Launch,
        _: bool,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult {
        self.interpret(&command.arguments[0], &command.env.iter().cloned().collect(), step.effects)
    }

    fn detach(&mut self, effects: Effects) {
        self.detached.push(effects);
    }

    fn cancel(&mut self, position: usize) {
        self.failing.retain(|other| *other != position);
    }

    fn join(&mut self, position: usize, step: &mut StepContext<'_, 'a>) -> (StepResult, Instant) {
        *step.effects = self.detached.extract_if(.., |effects| effects.step == position).next().unwrap();
        let ended =
            if self.failing.contains(&position) { Err(StepError::Exited(Exit::Code(1))) } else { Ok(()) };
        (ended, Instant::now())
    }

    fn start_services(&mut self, _: &mut StepContext<'_, 'a>) -> Result<StartedServices> {
        self.said.push("services up".into());
        Ok(StartedServices::default())
    }

    fn stop_services(&mut self, _: &mut StepContext<'_, 'a>) -> StepResult {
        self.said.push("services down".into());
        Ok(())
    }

    fn keep_failure(&mut self, _: &mut StepContext<'_, 'a>) {}
}

struct Silent;

impl Reporter for Silent {
    fn report(&self, _: Event) {}
}

/// A job with the workspace `/work`, before it has run.
pub struct FakeJob {
    pub spec: JobSpec,
    root: tempfile::TempDir,
}

pub struct Ran {
    pub result: Outcome,
    /// All that the scripts said, joined by spaces.
    pub said: String,
    pub record: RunRecord,
}

impl FakeJob {
    /// `fields` are those of the job, as a YAML mapping in flow style without its braces.
    pub fn new(fields: &str) -> Self {
        let source = format!(
            "{{on: push, env: {{LEVEL: workflow}}, jobs: {{test: {{runs-on: ubuntu-latest, {fields}}}}}}}"
        );
        let file = Arc::new(SourceFile::parse("ci.yml".into(), source));
        let workflow = file.workflow.as_ref().unwrap_or_else(|| panic!("{:?}", file.diagnostics));
        let context =
            Context::new(Object::from_iter([("github", Object::from_iter([("workspace", "/work")]))]));
        let cell = cells_of("ci", &workflow.jobs[0], &context).unwrap().remove(0);
        Self { spec: JobSpec::new(file, cell, context), root: tempfile::tempdir().unwrap() }
    }

    pub fn with_steps(steps: &[&str]) -> Self {
        Self::new(&format!("steps: [{{{}}}]", steps.join("}, {")))
    }

    pub fn with_file(self, path: &str, text: &str) -> Self {
        let path = self.root.path().join("work").join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
        self
    }

    pub fn run(&self) -> Ran {
        let spec = &self.spec;
        let interrupt = &Interrupt::default();
        let mut record = blank_record();
        let files = Files::under(self.root.path()).unwrap();
        let handler =
            FakeHandler { files, interrupt, said: Vec::new(), detached: Vec::new(), failing: Vec::new() };
        let log = Log::new(spec.masker().unwrap(), &Silent, None);
        let state = JobState::new(spec, None).unwrap();
        let mut steps =
            StepRunner::new(spec, state, log, &mut record, Limits::for_job(interrupt, None), handler);
        let result = steps.run_to_end().unwrap();
        let said = steps.handler.said.join(" ");
        Ran { result, said, record }
    }
}

fn blank_record() -> RunRecord {
    serde_json::from_value(json!({
        "format": RunRecord::FORMAT, "id": "00000000", "build": "00000000", "project": "", "workflow": "", "job": "", "cell": "",
        "name": "", "matrix": null, "event": "", "ref": "", "sha": "", "started": "2020-01-01T00:00:00Z", "duration_ms": 0,
        "base": "", "layers": [], "outputs": {}, "artifacts": {}, "steps": [], "trees": [], "is_replayable": false, "is_foreign": false,
    }))
    .unwrap()
}
