//! Runs Slurm's commands, and tracks the states of jobs.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use repro_core::{Error, Result};

/// How long one listing of the queue serves all cells. The controller is shared, so it is asked seldom.
const REFRESH_INTERVAL: Duration = Duration::from_secs(3);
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
/// The reasons for waiting that only an administrator can remove. They are substrings of what `squeue` prints.
const PERMANENT_REASONS: [&str; 9] = [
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
    let _span = tracing::debug_span!("slurm", program).entered();
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0);
    // The user's variables with these prefixes set filters, which would hide our jobs.
    let is_filter = |name: &String| name.starts_with("SQUEUE_") || name.starts_with("SCANCEL_");
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(is_filter) {
        command.env_remove(name);
    }
    let mut child = command.spawn().map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::Machine(format!("--executor slurm needs `{program}` on the PATH")),
        _ => Error::Machine(format!("cannot start `{program}`: {cause}")),
    })?;
    if let Some(mut stdin) = child.stdin.take() {
        // If the command does not read its input, its own message says why.
        stdin.write_all(input.as_bytes()).ok();
    }
    let output = child
        .wait_with_output()
        .map_err(|cause| Error::Machine(format!("cannot wait for `{program}`: {cause}")))?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if !output.status.success() {
        return Err(Error::Machine(format!("`{program}` failed: {}", text(&output.stderr))));
    }
    Ok(text(&output.stdout))
}

#[derive(Debug, Clone, PartialEq)]
pub enum State {
    /// The job is queued or suspended, for this reason.
    Waiting(String),
    /// The job will wait for ever, for this reason.
    Stuck(String),
    /// The job runs on this node.
    Running(String),
    /// The job has ended in this state, such as `NODE_FAIL`.
    Ended(String),
    /// Slurm has not been asked yet, or does not answer.
    Unknown,
}

impl State {
    fn of(state: &str, node: &str, reason: &str) -> Self {
        match state {
            "RUNNING" => Self::Running(node.into()),
            _ if ENDED.contains(&state) => Self::Ended(state.into()),
            "PENDING" if PERMANENT_REASONS.iter().any(|permanent| reason.contains(permanent)) => {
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
    /// Returns a job's state. `submitted` is when `sbatch` returned, since an older listing may lack the job.
    pub fn state_of(&self, job: &str, submitted: Instant) -> State {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.take_if(|listing| listing.answered.elapsed() > REFRESH_INTERVAL);
        let listing = known.get_or_insert_with(|| {
            let asked = Instant::now();
            let jobs = list();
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
