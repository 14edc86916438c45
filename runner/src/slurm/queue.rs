//! Slurm's commands, and what they say of jobs.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// One question in this time serves all cells, since the controller is shared with everyone.
const PAUSE: Duration = Duration::from_secs(3);
/// The states of a job that has ended, or is ending.
const ENDED: [&str; 12] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "COMPLETING",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "SPECIAL_EXIT",
    "TIMEOUT",
];
/// The reasons to wait that only an administrator can take away, as parts of what `squeue` prints.
const HOPELESS: [&str; 9] = [
    "BadConstraints",
    "DependencyNeverSatisfied",
    "InvalidAccount",
    "InvalidQOS",
    "PartitionConfig",
    "PartitionNodeLimit",
    "PartitionTimeLimit",
    "PerJob",
    "requeued held",
];

/// Runs one of Slurm's commands, out of reach of the terminal's Ctrl-C, and returns its output.
pub fn call(program: &str, arguments: &[impl AsRef<std::ffi::OsStr>], input: &str) -> Result<String> {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0);
    // These are filters, and would hide our jobs.
    let is_filter = |name: &String| name.starts_with("SQUEUE_") || name.starts_with("SCANCEL_");
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(is_filter) {
        command.env_remove(name);
    }
    let mut child = command.spawn().map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::Machine(format!("--executor slurm needs `{program}` on the PATH")),
        _ => Error::Machine(format!("cannot start `{program}`: {cause}")),
    })?;
    // One that does not read its input says why as it ends.
    child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    match output.status.success() {
        true => Ok(text(&output.stdout)),
        false => Err(Error::Machine(format!("`{program}` failed: {}", text(&output.stderr)))),
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum State {
    /// In the queue, or suspended, with why.
    Waiting(String),
    /// It will wait for ever, with why.
    Stuck(String),
    /// On that node.
    Running(String),
    /// With Slurm's word for how, such as `NODE_FAIL`.
    Ended(String),
    /// Slurm has not been asked yet, or does not answer.
    Unknown,
}

impl State {
    fn of(state: &str, node: &str, reason: &str) -> Self {
        match state {
            "RUNNING" => Self::Running(node.into()),
            _ if ENDED.contains(&state) => Self::Ended(state.into()),
            "PENDING" if HOPELESS.iter().any(|hopeless| reason.contains(hopeless)) => {
                Self::Stuck(reason.into())
            }
            "PENDING" if reason != "None" => Self::Waiting(reason.into()),
            _ => Self::Waiting(state.to_lowercase()),
        }
    }
}

#[derive(Default)]
pub struct Queue(Mutex<Option<Listing>>);

struct Listing {
    asked: Instant,
    answered: Instant,
    jobs: Option<HashMap<String, State>>,
}

impl Queue {
    /// `submitted` is when `sbatch` had returned.
    pub fn state_of(&self, job: &str, submitted: Instant) -> State {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.take_if(|listing| listing.answered.elapsed() > PAUSE);
        let listing = known.get_or_insert_with(|| {
            let (asked, jobs) = (Instant::now(), list());
            Listing { asked, answered: Instant::now(), jobs }
        });
        match listing.jobs.as_ref().filter(|_| listing.asked > submitted) {
            Some(jobs) => jobs.get(job).cloned().unwrap_or(State::Ended("gone from the queue".into())),
            None => State::Unknown,
        }
    }
}

fn list() -> Option<HashMap<String, State>> {
    let user = format!("--user={}", rustix::process::getuid().as_raw());
    let text =
        call("squeue", &["--noheader", "--all", "--states=all", &user, "--format=%i|%T|%N|%r"], "").ok()?;
    let job = |line: &str| match line.trim().splitn(4, '|').collect::<Vec<_>>()[..] {
        [id, state, node, reason] => Some((id.to_owned(), State::of(state, node, reason))),
        _ => None,
    };
    Some(text.lines().filter_map(job).collect())
}
