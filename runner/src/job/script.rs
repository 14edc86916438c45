//! Turns a `run` step into a command.

use std::path::{Path, PathBuf};

use repro_sandbox::{Command, Exit};
use repro_workflow::expr::Context;
use repro_workflow::{Diagnostic, Template};

use super::effects::Effects;
use super::limits::Limits;
use super::process::{Launch, Running};
use super::state::Variables;
use super::{Job, StepError, StepResult};
use crate::github::TEMP;

/// The shells that GitHub knows by name: the arguments of each, and its scripts' extension.
const SHELLS: [(&str, &str, &str); 4] = [
    ("bash", "--noprofile --norc -e -o pipefail {0}", ".sh"),
    ("sh", "-e {0}", ".sh"),
    ("python", "{0}", ".py"),
    ("pwsh", "-command \". '{0}'\"", ".ps1"),
];

impl<'a> Job<'a> {
    /// A setting of a `run` step: its own, else the job's default, else the workflow's. Actions have no defaults.
    fn run_setting(
        &self,
        name: &str,
        own: Option<&Template>,
        context: &Context,
    ) -> Result<Option<String>, Diagnostic> {
        let mut values = Vec::from_iter(own.map(|own| own.text(context)).transpose()?);
        let of_job = self.request.body().ok().and_then(|body| body.run_defaults.as_ref());
        let all = of_job.into_iter().chain(&self.request.cell.workflow.model().run_defaults);
        for defaults in all.filter(|_| self.state.scopes.is_empty()) {
            values.extend(
                defaults.pairs(context)?.into_iter().filter(|(key, _)| key == name).map(|(_, value)| value),
            );
        }
        Ok(values.into_iter().find(|value| !value.is_empty()))
    }

    pub(super) fn working_directory(
        &self,
        own: Option<&Template>,
        context: &Context,
    ) -> Result<PathBuf, Diagnostic> {
        let workspace = self.state.workspace();
        Ok(self
            .run_setting("working-directory", own, context)?
            .map_or(workspace.into(), |path| workspace.join(path)))
    }

    /// Writes the script into the sandbox, and returns the command that runs it.
    pub(super) fn script_command(
        &self,
        (script, shell): (&Template, Option<&Template>),
        effects: &Effects,
        directory: &Path,
        context: &Context,
        env: &Variables,
    ) -> StepResult<Command> {
        let files = self.machine.sandbox.files();
        if !files.metadata(directory).is_ok_and(|found| found.is_dir()) {
            return Err(StepError::failed(format!(
                "the working directory {} does not exist",
                directory.display()
            )));
        }
        let default = if self.machine.prefers_bash { "bash -e {0}" } else { "sh -e {0}" };
        let shell = self.run_setting("shell", shell, context)?.unwrap_or(default.into());
        let (arguments, path) = invocation(&shell, &format!("{TEMP}/_step-{}", effects.tag()))?;
        let mut text = script.text(context)?;
        if path.ends_with(".ps1") {
            text = format!(
                "$ErrorActionPreference = 'stop'\n{text}\nif (Test-Path variable:LASTEXITCODE) {{ exit $LASTEXITCODE }}"
            );
        }
        files.write(path.as_ref(), text.as_bytes()).map_err(|error| StepError::failed(error.to_string()))?;
        let command = self.command(arguments, directory, env);
        self.pinning.witness.begin_script(&text, &command.env);
        Ok(command)
    }

    /// The variables that a bash script sets or changes, unless it fails.
    pub(super) fn variables_after(
        &mut self,
        script: &str,
        env: &Variables,
        limits: Limits<'a>,
        effects: &mut Effects,
    ) -> crate::Result<Option<Vec<(String, String)>>> {
        let dump = format!("{TEMP}/_variables");
        let arguments = ["bash", "-c", &format!("{script}\nenv -0 > {dump}")].map(String::from).into();
        let command = self.command(arguments, self.state.workspace(), env);
        let running = self.spawn(&command.clone().into(), limits, effects)?;
        if self.wait_for(running, effects)?.0 != Exit::Code(0) {
            return Ok(None);
        }
        let text = String::from_utf8_lossy(&self.machine.sandbox.files().read(dump.as_ref(), 16 << 20)?)
            .into_owned();
        let pairs = text
            .split('\0')
            .filter_map(|entry| entry.split_once('='))
            .map(|(name, value)| (name.into(), value.into()));
        let is_new = |pair: &(String, String)| {
            !command.env.contains(pair) && !["_", "PWD", "OLDPWD", "SHLVL"].contains(&pair.0.as_str())
        };
        Ok(Some(pairs.filter(is_new).collect()))
    }

    pub(super) fn start_script(
        &mut self,
        command: &Launch,
        limits: Limits<'a>,
        effects: &Effects,
    ) -> StepResult<Running<'a>> {
        effects.create_files(self.machine.sandbox.files())?;
        self.watcher.begin_script(&self.machine.home);
        Ok(self.spawn(command, limits, effects).inspect_err(|_| self.watcher.end_script())?)
    }

    pub(super) fn end_script(&mut self, running: Running<'a>, effects: &mut Effects) -> StepResult {
        let guest = running.guest;
        let ended = self.wait_for(running, effects);
        self.watcher.end_script();
        let (exit, stop) = ended?;
        guest.map(|guest| self.dismiss(guest)).transpose()?;
        effects.exit_code = Some(exit.code());
        effects.read_files(self.machine.sandbox.files(), &mut self.log)?;
        match (stop, exit, effects.fault.take()) {
            (Some(_), ..) => Err(StepError::Stopped(stop)),
            (_, _, Some(fault)) => Err(StepError::Failed(fault)),
            (_, Exit::Code(0), _) => Ok(()),
            _ => Err(StepError::Exited(exit)),
        }
    }

    pub(super) fn script(
        &mut self,
        command: &Launch,
        limits: Limits<'a>,
        effects: &mut Effects,
    ) -> StepResult {
        let running = self.start_script(command, limits, effects)?;
        self.end_script(running, effects)
    }

    pub(super) fn command(&self, arguments: Vec<String>, directory: &Path, env: &Variables) -> Command {
        let env = self.state.variables(env).into_iter().collect();
        Command {
            arguments,
            env,
            directory: directory.to_string_lossy().into(),
            user: self.machine.user,
            terminal: false,
        }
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
