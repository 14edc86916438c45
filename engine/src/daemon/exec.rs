//! Further commands in a running container.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use bollard_stubs::models::ExecConfig;
use indexmap::IndexMap;
use repro_envs::image::User;
use repro_sandbox::{Command, Exit};

use super::Daemon;
use super::create::pairs_of;
use crate::container::{Container, Run};
use crate::fault::{Fault, Outcome};
use crate::locked;
use crate::process::{Stream, Terminal, code_of};

/// Past this many, the oldest that have ended are forgotten.
const MAX_EXECS: usize = 4096;
/// How long the output of a command may stay open after it has ended.
const LINGER: Duration = Duration::from_secs(1);
/// So many reads take all that a command can have left in its pipes.
const READS_OF_FULL_PIPES: usize = 16;
const MAX_ACCOUNTS_BYTES: u64 = 16 << 20;

pub struct Exec {
    pub id: String,
    pub container: Arc<Container>,
    pub config: ExecConfig,
    pub terminal: Mutex<Option<Terminal>>,
    started: OnceLock<()>,
    pub exit_code: OnceLock<i32>,
}

impl Daemon {
    pub fn create_exec(&self, container: Arc<Container>, config: ExecConfig) -> Outcome<String> {
        container.active_run()?;
        if config.cmd.as_ref().is_none_or(Vec::is_empty) {
            return Err(Fault::invalid("No exec command specified"));
        }
        let id = self.new_id();
        let mut execs = locked(&self.execs);
        if execs.len() >= MAX_EXECS {
            let ended = execs.values().position(|exec| exec.exit_code.get().is_some());
            execs.shift_remove_index(
                ended.ok_or(Fault::failed(format!(
                    "{MAX_EXECS} commands have yet to end, which is the limit"
                )))?,
            );
        }
        let exec = Exec {
            id: id.clone(),
            container,
            config,
            terminal: Mutex::default(),
            started: OnceLock::new(),
            exit_code: OnceLock::new(),
        };
        execs.insert(id.clone(), exec.into());
        Ok(id)
    }

    pub fn find_exec(&self, id: &str) -> Outcome<Arc<Exec>> {
        locked(&self.execs)
            .get(id)
            .cloned()
            .ok_or_else(|| Fault::absent(format!("No such exec instance: {id}")))
    }
}

impl Exec {
    pub fn is_running(&self) -> bool {
        self.started.get().is_some() && self.exit_code.get().is_none()
    }

    /// Returns the run in which the command is now due. That works only once.
    pub fn claim(&self) -> Outcome<Arc<Run>> {
        let run = self.container.active_run()?;
        self.started
            .set(())
            .map_err(|()| Fault::conflict(format!("exec command {} has already run", self.id)))?;
        Ok(run)
    }

    fn command(&self, run: &Run) -> Outcome<Command> {
        let ExecConfig { cmd, env, user, working_dir, tty, .. } = &self.config;
        let usual = &self.container.prepared.command;
        let mut variables: IndexMap<String, String> = usual.env.iter().cloned().collect();
        let mut ids = usual.user;
        if let Some(given) = user.as_ref().filter(|user| !user.is_empty()) {
            let sandbox = run.sandbox.lock();
            let read = |path: &str| {
                Ok(String::from_utf8_lossy(
                    &sandbox.files().read(path.as_ref(), MAX_ACCOUNTS_BYTES).unwrap_or_default(),
                )
                .into())
            };
            let user = User::find(given, read).map_err(Fault::invalid)?;
            ids = Some(user.ids);
            if pairs_of(self.container.config.env.iter().flatten()).all(|(name, _)| name != "HOME") {
                variables.insert("HOME".into(), user.home);
            }
        }
        let terminal = *tty == Some(true);
        if terminal {
            variables.entry("TERM".into()).or_insert("xterm".into());
        }
        variables.extend(pairs_of(env.iter().flatten()));
        Ok(Command {
            arguments: cmd.clone().unwrap_or_default(),
            env: variables.into_iter().collect(),
            directory: working_dir.clone().filter(|path| !path.is_empty()).unwrap_or(usual.directory.clone()),
            user: ids,
            terminal,
            dropped_capabilities: usual.dropped_capabilities,
            purpose: None,
        })
    }

    /// Runs the command to its end.
    pub fn run(
        &self,
        run: &Run,
        input: Option<impl std::io::Read + Send + 'static>,
        mut write: impl FnMut(Stream, &[u8]),
    ) {
        let input = input.filter(|_| self.config.attach_stdin == Some(true));
        let child = match self.command(run).and_then(|command| run.sandbox.spawn(&command, input.is_some())) {
            Ok(child) => child,
            Err(fault) => {
                write(Stream::Output, format!("exec failed: {}\r\n", fault.message).as_bytes());
                self.exit_code.set(code_of(&fault).min(127)).ok();
                return;
            }
        };
        if let (Some(terminal), Some(&[rows, columns])) =
            (&child.terminal, self.config.console_size.as_deref())
        {
            terminal.resize(rows as u16, columns as u16);
        }
        *locked(&self.terminal) = child.terminal;
        if let Some((mut input, mut pipe)) = input.zip(child.input) {
            std::thread::spawn(move || std::io::copy(&mut input, &mut pipe));
        }
        // A server that the command has started may keep its output open.
        let mut ended: Option<(Exit, Instant)> = None;
        let mut late_reads = 0;
        let gives_up = |is_silent: bool| {
            ended = ended.or_else(|| Some((run.sandbox.try_wait(child.process)?, Instant::now())));
            late_reads += usize::from(ended.is_some());
            (is_silent || late_reads > READS_OF_FULL_PIPES)
                && ended.is_some_and(|(_, time)| time.elapsed() > LINGER)
        };
        child.outputs.pump(gives_up, write);
        self.exit_code
            .set(ended.map_or_else(|| run.sandbox.wait(child.process), |(exit, _)| exit).code())
            .ok();
        *locked(&self.terminal) = None;
    }
}
