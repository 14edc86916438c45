//! The messages that a Slurm job sends to its submitter, through a file that both can see.

use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fs_err::File;
use fs_err::os::unix::fs::OpenOptionsExt;
use jiff::Timestamp;
use repro_core::{Error, Event, Reporter, Result, absent_as_none};
use repro_envs::Progress;
use repro_model::{Digest, RunRecord, StepRecord};
use serde::{Deserialize, Serialize};

/// How often a job sends a heartbeat, which also flushes its messages to the file server.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// How many messages the submitter reads before it checks for an interrupt.
const MAX_BATCH: usize = 256;

#[derive(Serialize, Deserialize)]
pub enum Message {
    Alive,
    Note(String),
    Warning(String),
    Task(String),
    Started(Box<RunRecord>),
    Ready,
    StepStarted(String),
    /// Bytes of a step's output, in base64.
    Output(String),
    Group(Option<String>),
    Mask(String),
    StepFinished(StepRecord),
    End(End),
}

/// How a job ended.
#[derive(Serialize, Deserialize)]
pub enum End {
    /// The cell ran, and its bundle is written.
    Ran {
        failed_step: Option<String>,
        /// The trees that the bundle lacks, because the server or the submitter has them already.
        left_out: Vec<Digest>,
        /// The name and the expiry of each uploaded artifact, and whether it replaced one that the job was given.
        artifacts: Vec<(String, Timestamp, bool)>,
    },
    Refused(Fault),
    Broke(Fault),
}

#[derive(Serialize, Deserialize)]
pub struct Fault {
    /// The user's arguments or files are at fault.
    pub is_input: bool,
    pub message: String,
    pub hint: Option<String>,
}

impl From<Fault> for Error {
    fn from(Fault { is_input, message, hint }: Fault) -> Self {
        match hint {
            hint if is_input => Self::Input { message, hint },
            Some(hint) => Self::Machine(format!("{message}\nhint: {hint}")),
            None => Self::Machine(message),
        }
    }
}

/// The job's side of the message file, which it appends to.
pub struct Messenger(Mutex<File>);

impl Messenger {
    pub fn new(folder: &Path) -> Result<Self> {
        let file = fs_err::OpenOptions::new()
            .append(true)
            .create_new(true)
            .mode(0o600)
            .open(folder.join(super::MESSAGES))?;
        Ok(Self(file.into()))
    }

    fn send(&self, message: &Message) -> io::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        file.write_all(line.as_bytes())?;
        if matches!(message, Message::Alive | Message::End(_)) { file.sync_data() } else { Ok(()) }
    }

    /// Sends heartbeats until `work` is done.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let (working, done) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while self.send(&Message::Alive).is_ok() {
                    if done.recv_timeout(HEARTBEAT_INTERVAL) != Err(mpsc::RecvTimeoutError::Timeout) {
                        break;
                    }
                }
            });
            // Dropping the sender, even in a panic, wakes the thread and ends it.
            let _sender = working;
            work()
        })
    }

    pub fn end(&self, end: End) -> Result<()> {
        Ok(self.send(&Message::End(end))?)
    }
}

impl Reporter for Messenger {
    fn report(&self, event: Event) {
        let message = match event {
            Event::Diagnostic(file, fault) => {
                Message::Warning(format!("{}: {fault}", file.place(fault.span)))
            }
            Event::Note(text) => Message::Note(text.into()),
            Event::Warning(text) => Message::Warning(text.into()),
            Event::Progress(Progress::Note(text)) => Message::Note(text),
            Event::Progress(Progress::Warning(text)) => Message::Warning(text),
            Event::Progress(Progress::Task { title, .. }) => Message::Task(title),
            Event::CellStarted(record) => Message::Started(record.clone().into()),
            Event::TaskEnded => Message::Ready,
            Event::StepStarted(name) => Message::StepStarted(name.into()),
            Event::Output(bytes) => Message::Output(STANDARD.encode(bytes)),
            Event::Group(title) => Message::Group(title.map(String::from)),
            Event::Mask(secret) => Message::Mask(secret.into()),
            Event::StepFinished(step) => Message::StepFinished(step.clone()),
            Event::Progress(Progress::Bytes(_)) | Event::CellFinished(_) => return,
        };
        // If the write fails, the job's last message will not arrive either, and the cell counts as lost.
        self.send(&message).ok();
    }
}

/// The submitter's side of the message file, which it reads.
pub struct Inbox {
    path: PathBuf,
    offset: u64,
}

impl Inbox {
    pub fn new(folder: &Path) -> Self {
        Self { path: folder.join(super::MESSAGES), offset: 0 }
    }

    /// Reads the next few messages. It reopens the file, since NFS shows another machine's writes only after an open.
    pub fn take(&mut self) -> io::Result<Vec<Message>> {
        let Some(mut file) = absent_as_none(File::open(&self.path))? else { return Ok(Vec::new()) };
        file.seek(SeekFrom::Start(self.offset))?;
        let mut file = BufReader::new(file);
        let mut line = Vec::new();
        let mut messages = Vec::new();
        while messages.len() < MAX_BATCH && file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            // Pages may arrive out of order, with zeros in the place of those that are late.
            let Ok(message) = serde_json::from_slice(&line) else { break };
            messages.push(message);
            self.offset += line.len() as u64;
            line.clear();
        }
        Ok(messages)
    }
}

pub fn decode(output: &str) -> Vec<u8> {
    STANDARD.decode(output).unwrap_or_default()
}
