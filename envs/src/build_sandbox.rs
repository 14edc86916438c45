//! A sandbox in which a layer is resolved or built.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::{LAYER_MTIME, OPAQUE, remove_all, says_no_room};
use repro_model::LayerId;
use repro_sandbox::{Bind, Command, Exit, Files, Network, Process, Role, Root, Sandbox, Spec, Users};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use tracing::{debug, debug_span};
use walkdir::WalkDir;

use crate::normalise::normalise;
use crate::session::POLL_INTERVAL;
use crate::{CA_BUNDLE, Error, Layer, Result, RuntimeOverlay, Session};

/// The folder in which tasks start and find their input files. It is not part of the layer.
pub const INPUTS: &str = "/run/repro/inputs";
/// At most this much is kept from the end of a task's output.
const MAX_OUTPUT_BYTES: u64 = 16 << 20;
/// At most this much of a failed task's output appears in its error.
const SHOWN_BYTES: usize = 3000;

pub struct BuildSandbox<'a> {
    session: Session<'a>,
    sandbox: Sandbox,
    inputs: PathBuf,
    /// The directory that becomes the layer.
    result: PathBuf,
    /// The directories that `result` lies on.
    below: Vec<PathBuf>,
    /// The temporary directories that are deleted before the layer is stored.
    scratch: Vec<PathBuf>,
}

/// The exit status of a task that failed, and the end of its output.
pub type Failure = (i32, String);

/// A command for the build sandbox, with the title that the user sees while it runs.
#[derive(Clone)]
pub struct Task {
    title: String,
    command: Command,
}

impl Task {
    /// Creates a task that runs a `sh` script. Its variables are the same on every machine and at every time.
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
        // Bytecode is compiled only by a task of its own, in a fixed order, so that it is reproducible.
        .env("PYTHONDONTWRITEBYTECODE", 1)
        .env("PYTHONHASHSEED", 0)
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.command.env.push((name.into(), value.to_string()));
        self
    }

    pub fn error(&self, (status, output): Failure) -> Error {
        Error::Task { task: self.title.clone(), status, output }
    }

    pub fn by_root(mut self) -> Self {
        self.command.user = Some(repro_sandbox::ROOT);
        self
    }

    /// Gives the host's CAs and proxies to a task that resolves or downloads.
    pub fn online(mut self) -> Self {
        let proxies = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, _)| name.to_lowercase().ends_with("_proxy"));
        let (exempt, proxies): (Vec<_>, Vec<_>) =
            proxies.partition(|(name, _)| name.eq_ignore_ascii_case("no_proxy"));
        // The user's own indexes are relayed on loopback, which must bypass any proxy.
        let exempt: Vec<&str> = exempt.iter().map(|(_, hosts)| hosts.as_str()).collect();
        let exempt =
            if exempt.contains(&"*") { "*".into() } else { [&["127.0.0.1"], &exempt[..]].concat().join(",") };
        self.command.env.extend(proxies);
        self.env("no_proxy", &exempt)
            .env("NO_PROXY", &exempt)
            .env("SSL_CERT_FILE", CA_BUNDLE)
            .env("PIP_CERT", CA_BUNDLE)
    }
}

impl<'a> BuildSandbox<'a> {
    /// Starts a sandbox that changes `root` in place.
    pub fn in_directory(session: &Session<'a>, root: PathBuf, inputs: PathBuf) -> Result<Self> {
        Self::start(session, Root::Directory(root.clone()), inputs, root, Network::None)
    }

    /// Starts a sandbox on `layers` and the optional directory `more`. What its tasks change becomes the layer.
    pub fn on(session: &Session<'a>, layers: &[Layer], more: Option<PathBuf>, online: bool) -> Result<Self> {
        Self::above(session, layers, more, online, session.lease.directory("upper")?)
    }

    /// Does the same as [`Self::on`], but the new layer starts with the files in `upper`.
    pub fn above(
        session: &Session<'a>,
        layers: &[Layer],
        more: Option<PathBuf>,
        online: bool,
        upper: PathBuf,
    ) -> Result<Self> {
        // A build has one user, so it needs the checkouts that have no owners.
        let checkouts = layers.iter().map(|layer| session.lease.checkout(layer.id));
        let mut below = checkouts.collect::<repro_cache::Result<Vec<_>>>()?;
        below.extend(more);
        if online {
            below.push(RuntimeOverlay::of_base(session.lease, &below[0], None)?.directory);
        }
        let work = session.lease.directory("work")?;
        let inputs = session.lease.directory("inputs")?;
        let root = Root::Overlay {
            layers: below.iter().cloned().map(Into::into).collect(),
            upper: upper.clone(),
            work: work.clone(),
        };
        let mut sandbox =
            Self::start(session, root, inputs, upper, if online { Network::Host } else { Network::None })?;
        sandbox.below = below;
        sandbox.scratch.push(work);
        Ok(sandbox)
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
        debug!("starting a build sandbox");
        // Every machine builds with one id, so that a layer's digest does not depend on the user's ids.
        let sandbox = Sandbox::start(&Spec {
            root,
            binds,
            network,
            hardware: Default::default(),
            users: Users::Shared,
            role: Role::Build,
            options: Default::default(),
        })?;
        Ok(Self {
            session: *session,
            sandbox,
            scratch: vec![inputs.clone(), tmp],
            inputs,
            result,
            below: Vec::new(),
        })
    }

    /// Returns the host's path of [`INPUTS`]. Write there only before the first task, which could plant links in
    /// it.
    pub fn inputs(&self) -> &Path {
        &self.inputs
    }

    pub fn files(&self) -> &Files {
        self.sandbox.files()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(self.files().write(&Path::new(INPUTS).join(name), content.as_ref())?)
    }

    /// Runs the task and returns its output. Fails if the task does.
    pub fn run(&mut self, task: Task) -> Result<String> {
        Ok(self.run_together(vec![task])?.concat())
    }

    /// Runs the tasks at the same time and returns their outputs. Fails if any task does.
    pub fn run_together(&mut self, tasks: Vec<Task>) -> Result<Vec<String>> {
        let ended = self.finish(tasks.clone())?.into_iter().zip(tasks);
        ended.map(|(ended, task)| ended.map_err(|failure| task.error(failure))).collect()
    }

    /// Runs a task that may fail. The inner result is its output, or its failure.
    pub fn attempt(&mut self, task: Task) -> Result<Result<String, Failure>> {
        Ok(self.finish(vec![task])?.remove(0))
    }

    /// Starts all the tasks and waits for them. Each gives its output, or its failure.
    fn finish(&mut self, tasks: Vec<Task>) -> Result<Vec<Result<String, Failure>>> {
        let Some(first) = tasks.first() else { return Ok(Vec::new()) };
        let _span = debug_span!("task", title = first.title, processes = tasks.len()).entered();
        self.session.task(&first.title)?;
        let mut running = Vec::new();
        for task in tasks {
            // The pipe's writing end is dropped at once, so the task reads an empty input.
            let input = io::pipe()?.0;
            // On a full disk the output would be cut short, and it may be the list of a layer's packages.
            let log = File::from(memfd_create("log", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
            let process = self.sandbox.spawn(&task.command, [input.as_fd(), log.as_fd(), log.as_fd()])?;
            debug!("started a process");
            running.push((process, log));
        }
        let logs: Vec<&File> = running.iter().map(|(_, log)| log).collect();
        running.iter().map(|(process, log)| self.wait(*process, log, &logs)).collect()
    }

    fn wait(&mut self, process: Process, log: &File, all_logs: &[&File]) -> Result<Result<String, Failure>> {
        let exit = loop {
            all_logs.iter().copied().try_for_each(drop_head)?;
            match self.sandbox.wait(process, POLL_INTERVAL)? {
                Some(exit) => break exit,
                None => self.session.check_interrupt()?,
            }
        };
        debug!(status = exit.code(), "the process ended");
        let bytes = read_tail(log)?;
        let output = String::from_utf8_lossy(&bytes);
        let end = output[output.floor_char_boundary(output.len().saturating_sub(SHOWN_BYTES))..].trim_end();
        match exit {
            Exit::Code(0) => Ok(Ok(output.into())),
            // This is no verdict on the packages, so no pin may be given up for it.
            _ if says_no_room(&output) => Err(io::Error::new(io::ErrorKind::StorageFull, end).into()),
            _ => Ok(Err((exit.code(), end.into()))),
        }
    }

    /// Normalises and stores what the tasks changed.
    pub fn into_layer(self) -> Result<LayerId> {
        self.into_layer_of(Path::new("/"))
    }

    /// Does the same as [`Self::into_layer`], but keeps nothing that would hide a file below, and nothing of dpkg's.
    pub fn into_layer_of_new_files(mut self) -> Result<LayerId> {
        self.sandbox.stop();
        let below = self.below.iter().map(|layer| Files::under(layer)).collect::<io::Result<Vec<_>>>()?;
        // The walk follows no link, so nothing outside the layer is touched.
        for entry in WalkDir::new(&self.result).min_depth(1).contents_first(true) {
            let entry = entry.map_err(io::Error::from)?;
            let path = entry.path().strip_prefix(&self.result).unwrap_or(entry.path());
            if entry.file_type().is_dir() {
                rustix::fs::lremovexattr(entry.path(), OPAQUE).ok();
            } else if path.starts_with("var/lib/dpkg") || below.iter().any(|layer| layer.kind(path).is_ok()) {
                fs::remove_file(entry.path())?;
            }
        }
        self.into_layer()
    }

    /// Does the same as [`Self::into_layer`], but keeps only what lies in `folder`.
    pub fn into_layer_of(self, folder: &Path) -> Result<LayerId> {
        // The sandbox stops first, so that no process changes the files while they are read.
        drop(self.sandbox);
        self.session.task("Storing the layer")?;
        debug!("storing the layer");
        for path in &self.scratch {
            remove_all(path)?;
        }
        let mut level = self.result.clone();
        for kept in folder.iter().skip(1) {
            for entry in fs::read_dir(&level)? {
                let entry = entry?;
                if entry.file_name() != kept {
                    remove_all(&entry.path())?;
                }
            }
            level.push(kept);
            // A task may have put a link here, which must not be followed on the host.
            if !level.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                break;
            }
        }
        normalise(&self.result, &self.below)?;
        Ok(LayerId(self.session.lease.absorb(&self.result)?))
    }
}

fn tail_start(log: &File) -> io::Result<u64> {
    Ok(log.metadata()?.len().saturating_sub(MAX_OUTPUT_BYTES))
}

/// Frees what will not be read. A log lies in memory, which a task that never stops writing would fill.
fn drop_head(log: &File) -> io::Result<()> {
    match tail_start(log)? {
        0 => Ok(()),
        length => Ok(fallocate(log, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, length)?),
    }
}

fn read_tail(mut log: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    log.seek(SeekFrom::Start(tail_start(log)?))?;
    log.read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_long_log_holds_only_its_end_in_memory() {
        let mut log = File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap());
        for letter in *b"abc" {
            log.write_all(&vec![letter; MAX_OUTPUT_BYTES as usize]).unwrap();
            drop_head(&log).unwrap();
            assert_eq!(log.metadata().unwrap().blocks() * 512, MAX_OUTPUT_BYTES);
        }
        assert!(read_tail(&log).unwrap() == vec![b'c'; MAX_OUTPUT_BYTES as usize]);
    }
}
