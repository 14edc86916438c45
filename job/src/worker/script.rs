//! Runs scripts: those of steps, those that activate an environment, and a person's shell.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use repro_core::{Result, StepError, StepResult, TEMP};
use repro_sandbox::{Command, Exit};

use super::Worker;
use crate::advice;
use crate::effects::Effects;
use crate::handler::{Script, StepContext};
use crate::state::{JobState, Variables};
use crate::step_cache::{Decision, StepCache, Surroundings};

/// The shells that GitHub knows by name: the arguments of each, and its scripts' extension.
const SHELLS: [(&str, &str, &str); 4] = [
    ("bash", "--noprofile --norc -e -o pipefail {0}", ".sh"),
    ("sh", "-e {0}", ".sh"),
    ("python", "{0}", ".py"),
    ("pwsh", "-command \". '{0}'\"", ".ps1"),
];
/// This program runs the script of the step that a shell stands at.
const STEP_PROGRAM: &str = "/usr/local/bin/repro-step";
const MAX_VARIABLES_BYTES: u64 = 16 << 20;

impl<'a> Worker<'a> {
    pub(super) fn run_or_reuse(&mut self, script: &Script, step: &mut StepContext<'_, 'a>) -> StepResult {
        let command = self.write_script(script, step.state, step.effects)?;
        let ended = self.keep_script(script, command, step, |worker, command, step| {
            worker.through_step_cache(script, command, step)
        });
        if ended.is_err()
            && let Some(hint) = advice::explain(&step.log.tail(), self.machine.files())
                .or_else(|| advice::explain_users(&step.log.tail(), &script.text, self.job.spec))
        {
            step.print(&format!("hint: {hint}"))?;
        }
        ended
    }

    fn through_step_cache(
        &mut self,
        script: &Script,
        command: Command,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult {
        let (step_cache, mut around) = self.step_cache();
        match step_cache.before(script, &command, &mut around, step)? {
            Decision::Reused => Ok(()),
            Decision::Run => self.run_or_start(&command.into(), script.is_background, step),
            Decision::RunAndStore(attempt) => {
                let ended = self.run_process(&command.into(), step);
                let (step_cache, mut around) = self.step_cache();
                step_cache.after(*attempt, ended, script, &mut around, step)
            }
        }
    }

    /// Splits off the step cache, with what it needs of the other parts.
    fn step_cache(&mut self) -> (&mut StepCache<'a>, Surroundings<'_, 'a>) {
        let around = Surroundings {
            machine: &mut self.machine,
            watch: self.watcher.watch(),
            pins: &self.pinning.pins,
            has_background: self.processes.first_background().is_some(),
            docker_calls: self.docker.calls(),
            is_private: self.caches.is_private,
            step_began: self.step_began,
        };
        (&mut self.step_cache, around)
    }

    /// Writes the script into the sandbox, and returns the command that runs it.
    fn write_script(&self, script: &Script, state: &JobState, effects: &Effects) -> StepResult<Command> {
        let files = self.machine.files();
        if !files.metadata(&script.directory).is_ok_and(|found| found.is_dir()) {
            return Err(StepError::failed(format!(
                "the working directory {} does not exist",
                script.directory.display()
            )));
        }
        let default = if self.machine.prefers_bash { "bash -e {0}" } else { "sh -e {0}" };
        let stem = format!("{TEMP}/_step-{}", effects.tag());
        let (arguments, path) = invocation(script.shell.as_deref().unwrap_or(default), &stem)?;
        let mut text = script.text.clone();
        if path.ends_with(".ps1") {
            text = format!(
                "$ErrorActionPreference = 'stop'\n{text}\nif (Test-Path variable:LASTEXITCODE) {{ exit $LASTEXITCODE }}"
            );
        }
        files.write(path.as_ref(), text.as_bytes()).map_err(|error| StepError::failed(error.to_string()))?;
        let command = self.machine.command(state, arguments, &script.directory, script.env);
        self.pinning.observer.begin_script(&text, &command.env);
        Ok(command)
    }

    /// Runs the activation scripts of `repro.toml`'s conda packages, and returns the variables that they set.
    pub fn activate(&mut self, step: &mut StepContext<'_, 'a>) -> Result<Vec<(String, String)>> {
        let hooks =
            self.machine.environment.declared.as_ref().map(|prefix| format!("{prefix}/etc/conda/activate.d"));
        let Some(hooks) = hooks.filter(|hooks| self.machine.files().metadata(hooks.as_ref()).is_ok()) else {
            return Ok(Vec::new());
        };
        let script = format!("for hook in {hooks}/*.sh; do [ ! -f \"$hook\" ] || . \"$hook\"; done");
        Ok(self.variables_after(&script, &step.state.env(), step)?.unwrap_or_default())
    }

    /// Returns the variables that a bash script sets or changes, unless it fails.
    pub(super) fn variables_after(
        &mut self,
        script: &str,
        env: &Variables,
        step: &mut StepContext<'_, 'a>,
    ) -> Result<Option<Vec<(String, String)>>> {
        let dump = format!("{TEMP}/_variables");
        let arguments = ["bash", "-c", &format!("{script}\nenv -0 > {dump}")].map(String::from).into();
        let command = self.machine.command(step.state, arguments, step.state.workspace(), env);
        let process = self.spawn(&command.clone().into(), step)?;
        if self.wait_for(process, step)?.exit != Exit::Code(0) {
            return Ok(None);
        }
        let bytes = self.machine.files().read(dump.as_ref(), MAX_VARIABLES_BYTES)?;
        let text = String::from_utf8_lossy(&bytes);
        let pairs = text
            .split('\0')
            .filter_map(|entry| entry.split_once('='))
            .map(|(name, value)| (name.into(), value.into()));
        let is_new = |pair: &(String, String)| {
            !command.env.contains(pair) && !["_", "PWD", "OLDPWD", "SHLVL"].contains(&pair.0.as_str())
        };
        Ok(Some(pairs.filter(is_new).collect()))
    }

    /// Hands the sandbox to a person, who stands where the step with these effects would.
    ///
    /// Returns their command, and whether the program `repro-step` is there.
    pub fn open_shell(
        &mut self,
        state: &JobState,
        effects: &Effects,
        env: &Variables,
        directory: &Path,
        script: Option<Script>,
    ) -> Result<(Command, bool)> {
        let files = self.machine.files();
        effects.create_files(files)?;
        if let Some(recorder) = self.job.recorder {
            recorder.begin_step(effects.step);
        }
        self.job.allotment.determinism().inspect(|determinism| determinism.begin_step(effects.step));
        let script = script.and_then(|script| self.write_script(&script, state, effects).ok());
        if let Some(script) = &script {
            let arguments = self.as_in_step(script)?;
            let enter = shlex::try_join(["cd", &script.directory]).unwrap_or_default();
            let run = shlex::try_join(arguments.iter().map(String::as_str)).unwrap_or_default();
            files.write(STEP_PROGRAM.as_ref(), format!("#!/bin/sh\n{enter} && exec {run}\n").as_bytes())?;
            files.open(STEP_PROGRAM.as_ref())?.set_permissions(std::fs::Permissions::from_mode(0o755))?;
        }
        let directory = if files.metadata(directory).is_ok() { directory } else { state.workspace() };
        let command = Command {
            purpose: Some("shell".into()),
            ..self.machine.command(state, Vec::new(), directory, env)
        };
        self.machine.prepare_compilers(&command)?;
        // The person's terminal must show nothing else.
        self.processes.discard_output();
        Ok((command, script.is_some()))
    }
}

/// The arguments that `shell` stands for, and the script's path, which is `stem` with an extension.
fn invocation(shell: &str, stem: &str) -> StepResult<(Vec<String>, String)> {
    let (program, template) = shell.trim().split_once(char::is_whitespace).unwrap_or((shell.trim(), ""));
    let known = SHELLS.iter().find(|(name, ..)| name.eq_ignore_ascii_case(program));
    let (program, template) = match known {
        Some((name, default, _)) if template.is_empty() => (*name, *default),
        _ => (program, template),
    };
    let words = shlex::split(template).filter(|_| template.contains("{0}")).ok_or_else(|| {
        StepError::failed(format!(
            "the shell `{shell}` must be bash, sh, python, pwsh, or a command with `{{0}}` in it"
        ))
    })?;
    let path = format!("{stem}{}", known.map_or("", |(.., extension)| extension));
    Ok((
        [program.into()].into_iter().chain(words.iter().map(|word| word.replace("{0}", &path))).collect(),
        path,
    ))
}
