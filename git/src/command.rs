//! Runs the git program.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use repro_core::{Error, Result};
use rustix::process::{Pid, Signal, kill_process_group};

/// A builder for one call of git.
pub struct Git<'a> {
    command: Command,
    /// The subcommand. It is the only part of the command line that is logged.
    name: &'static str,
    input: Vec<u8>,
    output: Option<fs_err::File>,
    /// How many settings have been passed so far.
    settings: usize,
    should_stop: Option<&'a dyn Fn() -> bool>,
}

impl<'a> Git<'a> {
    /// Starts a command that has the user's configuration, but cannot prompt, fetch lazily or start a file monitor.
    pub fn new(git_dir: &Path, work_tree: Option<&Path>, name: &'static str) -> Self {
        let mut command = Command::new("git");
        // Hooks and `git rebase --exec` leave variables that point at their own repository.
        let kept = |name: &str| {
            name.starts_with("GIT_SSL_") || ["GIT_EXEC_PATH", "GIT_CONFIG_GLOBAL"].contains(&name)
        };
        let inherited = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        for name in inherited.filter(|name| name.starts_with("GIT_") && !kept(name)) {
            command.env_remove(name);
        }
        command.envs([("GIT_TERMINAL_PROMPT", "0"), ("GIT_NO_LAZY_FETCH", "1"), ("GIT_OPTIONAL_LOCKS", "0")]);
        command.env("GIT_DIR", git_dir).current_dir(work_tree.unwrap_or(Path::new("/")));
        command.envs(work_tree.map(|path| ("GIT_WORK_TREE", path))).arg(name);
        Self { command, name, input: Vec::new(), output: None, settings: 0, should_stop: None }
            .setting("core.fsmonitor", "false")
    }

    /// Starts a command in a repository of our own, with none of the user's configuration or credentials.
    pub fn isolated(git_dir: &Path, work_tree: Option<&Path>, name: &'static str) -> Self {
        Self::new(git_dir, work_tree, name)
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("HOME", "/nonexistent")
            .env("XDG_CONFIG_HOME", "/nonexistent")
            // A reflog would name the user, the host and the store.
            .setting("core.logAllRefUpdates", "false")
            .setting("gc.autoDetach", "false")
            .setting("maintenance.autoDetach", "false")
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets a configuration value. It is passed in variables, so that a token is never on the command line.
    pub fn setting(mut self, key: &str, value: &str) -> Self {
        let index = self.settings;
        self.settings += 1;
        self.env(&format!("GIT_CONFIG_KEY_{index}"), key)
            .env(&format!("GIT_CONFIG_VALUE_{index}"), value)
            .env("GIT_CONFIG_COUNT", (index + 1).to_string())
    }

    pub fn current_dir(mut self, directory: &Path) -> Self {
        self.command.current_dir(directory);
        self
    }

    pub fn input(self, input: Vec<u8>) -> Self {
        Self { input, ..self }
    }

    /// Kills the command, and fails with [`Error::Interrupted`], once `should_stop` returns true.
    pub fn until(self, should_stop: &'a dyn Fn() -> bool) -> Self {
        Self { should_stop: Some(should_stop), ..self }
    }

    /// Runs the command for its effect.
    pub fn run(self) -> Result<()> {
        self.bytes().map(drop)
    }

    pub fn bytes(self) -> Result<Vec<u8>> {
        let name = self.name;
        let output = self.output()?;
        if output.status.success() { Ok(output.stdout) } else { Err(failure(name, &output)) }
    }

    /// Runs the command with its output in a file, for output that may not fit in memory.
    pub fn write_to(self, file: fs_err::File) -> Result<()> {
        Self { output: Some(file), ..self }.run()
    }

    pub fn text(self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes()?).trim_end().into())
    }

    /// Returns the output, or `None` if git fails without a message, which is how its queries say "not found".
    pub fn answer(self) -> Result<Option<String>> {
        match self.text() {
            Err(Error::Git { cause, .. }) if cause.is_empty() => Ok(None),
            result => result.map(Some),
        }
    }

    /// Runs the command and leaves its exit code to the caller.
    pub fn output(mut self) -> Result<Output> {
        let stdout = self.output.take().map_or_else(Stdio::piped, |file| file.into_parts().0.into());
        // In a process group of its own, git misses the terminal's Ctrl-C, and can be killed with its helpers.
        self.command.stdin(Stdio::piped()).stdout(stdout).stderr(Stdio::piped()).process_group(0);
        let _span = tracing::debug_span!("git", command = self.name).entered();
        let mut child = self.command.spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                Error::Git { command: self.name.into(), cause: "git is not installed".into() }
            }
            kind => io::Error::new(kind, format!("cannot start `git {}`: {error}", self.name)).into(),
        })?;
        let group = Pid::from_child(&child);
        let stdin = child.stdin.take();
        let (sender, receiver) = mpsc::channel();
        std::thread::scope(|scope| {
            if self.input.is_empty() && self.should_stop.is_none() {
                drop(stdin);
                return Ok(child.wait_with_output()?);
            }
            // Writing and reading need a thread each, since git may fill its output pipe before it has read all input.
            scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(&self.input)));
            scope.spawn(move || sender.send(child.wait_with_output()));
            loop {
                if let Ok(output) = receiver.recv_timeout(Duration::from_millis(50)) {
                    return output.map_err(Error::from);
                }
                if self.should_stop.is_some_and(|should_stop| should_stop()) {
                    kill_process_group(group, Signal::TERM).ok();
                    return Err(Error::Interrupted);
                }
            }
        })
    }
}

pub fn failure(command: &str, output: &Output) -> Error {
    let cause = String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("fatal: ").to_owned();
    Error::Git { command: command.into(), cause }
}

/// Joins paths into the input that `-z --stdin` expects.
pub fn nul_separated(paths: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| [path.as_ref().as_encoded_bytes(), b"\0"].concat()).collect()
}
