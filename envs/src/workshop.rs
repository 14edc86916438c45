//! A sandbox in which a layer is resolved or built.

use std::io::{Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::{LAYER_MTIME, remove_all};
use repro_model::LayerId;
use repro_sandbox::{Bind, Command, Exit, Files, Network, Process, Root, Sandbox, Spec};

use crate::normalise::normalise;
use crate::session::PATIENCE;
use crate::{CA_BUNDLE, Error, Fittings, Layer, Result, Session};

/// Where tasks start. It is no part of the layer.
pub const INPUTS: &str = "/run/repro/inputs";
/// How much of a task's output is read, and how much of a failed one's is shown.
const MAX_OUTPUT_BYTES: u64 = 16 << 20;
const SHOWN_BYTES: usize = 3000;

pub struct Workshop<'a> {
    session: Session<'a>,
    sandbox: Sandbox,
    inputs: PathBuf,
    /// The directory that becomes the layer, and those that it lies on.
    result: PathBuf,
    below: Vec<PathBuf>,
    /// Deleted with the workshop.
    scratch: Vec<PathBuf>,
}

#[derive(Clone)]
pub struct Task {
    title: String,
    command: Command,
}

impl Task {
    /// A `sh` script with arguments. Its variables are the same on every machine and at every time.
    pub fn script(title: &str, script: &str, arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let words = ["/bin/sh", "-ec", script, "repro"].map(String::from);
        let arguments = words.into_iter().chain(arguments.into_iter().map(Into::into)).collect();
        Self {
            title: title.into(),
            command: Command { arguments, directory: INPUTS.into(), ..Command::default() },
        }
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("HOME", "/tmp")
        .env("LC_ALL", "C.UTF-8")
        .env("TZ", "UTC")
        .env("DEBIAN_FRONTEND", "noninteractive")
        .env("SOURCE_DATE_EPOCH", LAYER_MTIME.seconds)
        // Bytecode then comes only from compiling on purpose, in a fixed order.
        .env("PYTHONDONTWRITEBYTECODE", 1)
        .env("PYTHONHASHSEED", 0)
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.command.env.push((name.into(), value.to_string()));
        self
    }

    pub fn by_root(mut self) -> Self {
        self.command.user = Some(repro_sandbox::ROOT);
        self
    }

    /// Gives the host's CAs and proxies to a task that resolves or downloads.
    pub fn online(self) -> Self {
        let proxies = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, _)| name.to_lowercase().ends_with("_proxy"));
        let (exempt, proxies): (Vec<_>, Vec<_>) =
            proxies.partition(|(name, _)| name.eq_ignore_ascii_case("no_proxy"));
        // The user's own indexes are relayed on loopback.
        let exempt: Vec<&str> = exempt.iter().map(|(_, hosts)| hosts.as_str()).collect();
        let exempt =
            if exempt.contains(&"*") { "*".into() } else { [&["127.0.0.1"], &exempt[..]].concat().join(",") };
        proxies
            .into_iter()
            .fold(self, |task, (name, value)| task.env(&name, value))
            .env("no_proxy", &exempt)
            .env("NO_PROXY", &exempt)
            .env("SSL_CERT_FILE", CA_BUNDLE)
            .env("PIP_CERT", CA_BUNDLE)
    }
}

impl<'a> Workshop<'a> {
    /// Works on `root` in place.
    pub fn in_directory(session: &Session<'a>, root: PathBuf, inputs: PathBuf) -> Result<Self> {
        Self::start(session, Root::Directory(root.clone()), inputs, root, Network::None)
    }

    /// Works above `layers` and one more directory. The changes become the layer.
    pub fn on(session: &Session<'a>, layers: &[Layer], more: Option<PathBuf>, online: bool) -> Result<Self> {
        Self::above(session, layers, more, online, session.lease.directory("upper")?)
    }

    /// The same, starting from the files in `upper`.
    pub fn above(
        session: &Session<'a>,
        layers: &[Layer],
        more: Option<PathBuf>,
        online: bool,
        upper: PathBuf,
    ) -> Result<Self> {
        let mut below: Vec<PathBuf> = layers.iter().map(|layer| layer.path.clone()).chain(more).collect();
        if online {
            below.push(Fittings::of_base(session.lease, &below[0], None)?.directory);
        }
        let (work, inputs) = (session.lease.directory("work")?, session.lease.directory("inputs")?);
        let root = Root::Overlay { layers: below.clone(), upper: upper.clone(), work: work.clone() };
        let mut workshop =
            Self::start(session, root, inputs, upper, if online { Network::Host } else { Network::None })?;
        workshop.below = below;
        workshop.scratch.push(work);
        Ok(workshop)
    }

    fn start(
        session: &Session<'a>,
        root: Root,
        inputs: PathBuf,
        result: PathBuf,
        network: Network,
    ) -> Result<Self> {
        let tmp = session.lease.directory("tmp")?;
        let binds = vec![Bind::new(&inputs, INPUTS, true), Bind::new(&tmp, "/tmp", true)];
        let sandbox = Sandbox::start(&Spec { root, binds, network, hardware: Default::default() })?;
        Ok(Self {
            session: *session,
            sandbox,
            scratch: vec![inputs.clone(), tmp],
            inputs,
            result,
            below: Vec::new(),
        })
    }

    /// [`INPUTS`] as the host sees it. Write there directly only before the first task.
    pub fn inputs(&self) -> &Path {
        &self.inputs
    }

    pub fn files(&self) -> &Files {
        self.sandbox.files()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(self.files().write(&Path::new(INPUTS).join(name), content.as_ref())?)
    }

    /// The task's output. It is an error if the task fails.
    pub fn run(&mut self, task: Task) -> Result<String> {
        Ok(self.run_together(vec![task])?.concat())
    }

    pub fn run_together(&mut self, tasks: Vec<Task>) -> Result<Vec<String>> {
        let title = tasks.first().map(|task| task.title.clone()).unwrap_or_default();
        let failed = |(status, output)| Error::Task { task: title.clone(), status, output };
        self.finish(tasks)?.into_iter().map(|ended| ended.map_err(failed)).collect()
    }

    /// The task's output, or the end of it as an error if the task failed.
    pub fn attempt(&mut self, task: Task) -> Result<Result<String, String>> {
        Ok(self.finish(vec![task])?.remove(0).map_err(|(_, output)| output))
    }

    fn finish(&mut self, tasks: Vec<Task>) -> Result<Vec<Result<String, (i32, String)>>> {
        tasks.first().map(|task| self.session.task(&task.title)).transpose()?;
        let mut running = Vec::new();
        for task in tasks {
            let (nothing, log) = (std::io::pipe()?.0, tempfile::tempfile_in(&self.inputs)?);
            running
                .push((self.sandbox.spawn(&task.command, [nothing.as_fd(), log.as_fd(), log.as_fd()])?, log));
        }
        running.into_iter().map(|(process, log)| self.wait(process, log)).collect()
    }

    fn wait(&mut self, process: Process, mut log: std::fs::File) -> Result<Result<String, (i32, String)>> {
        let exit = loop {
            match self.sandbox.wait(process, PATIENCE)? {
                Some(exit) => break exit,
                None => self.session.check_interrupt()?,
            }
        };
        let mut bytes = Vec::new();
        log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(MAX_OUTPUT_BYTES)))?;
        log.read_to_end(&mut bytes)?;
        let output = String::from_utf8_lossy(&bytes);
        let end = output[output.floor_char_boundary(output.len().saturating_sub(SHOWN_BYTES))..].trim_end();
        Ok(if exit == Exit::Code(0) { Ok(output.into()) } else { Err((exit.code(), end.into())) })
    }

    /// Normalises and stores what the tasks changed.
    pub fn into_layer(self) -> Result<LayerId> {
        self.into_layer_of(Path::new("/"))
    }

    /// The same, keeping only what lies in `folder`.
    pub fn into_layer_of(self, folder: &Path) -> Result<LayerId> {
        drop(self.sandbox);
        self.session.task("Storing the layer")?;
        self.scratch.iter().try_for_each(|path| remove_all(path))?;
        let mut level = self.result.clone();
        for kept in folder.iter().skip(1) {
            for entry in fs::read_dir(&level)? {
                let entry = entry?;
                if entry.file_name() != kept {
                    remove_all(&entry.path())?;
                }
            }
            level.push(kept);
            if !level.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                break;
            }
        }
        normalise(&self.result, &self.below)?;
        Ok(LayerId(self.session.lease.absorb(&self.result)?))
    }
}
