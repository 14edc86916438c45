//! Runs a program, and checks how it ended.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

pub trait Run {
    fn start_with(&mut self, stdin: Stdio, stdout: Option<Stdio>) -> Running;

    fn start(&mut self) -> Running {
        self.start_with(Stdio::null(), None)
    }

    fn finish(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Run for Command {
    fn start_with(&mut self, stdin: Stdio, stdout: Option<Stdio>) -> Running {
        let out = NamedTempFile::new().unwrap();
        let err = NamedTempFile::new().unwrap();
        let to = |file: &NamedTempFile| Stdio::from(File::options().append(true).open(file).unwrap());
        let child =
            self.stdin(stdin).stdout(stdout.unwrap_or_else(|| to(&out))).stderr(to(&err)).spawn().unwrap();
        Running { child: Some(child), out, err }
    }
}

/// A child process whose output goes to files. Dropping it kills the process.
pub struct Running {
    child: Option<Child>,
    out: NamedTempFile,
    err: NamedTempFile,
}

fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap()).into()
}

impl Running {
    /// Returns once either stream holds `wanted`.
    #[track_caller]
    pub fn wait_for(&self, wanted: &str) -> &Self {
        let printed = || self.printed();
        wait_until(|| printed().contains(wanted) || self.has_ended());
        assert!(printed().contains(wanted), "it ended without `{wanted}`:\n{}", printed());
        self
    }

    pub fn id(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    /// Returns whether the process has ended, without reaping it, so that its id stays valid for signals.
    pub fn has_ended(&self) -> bool {
        text(format!("/proc/{}/stat", self.id()).as_ref()).contains(") Z ")
    }

    pub fn printed(&self) -> String {
        text(self.out.path()) + &text(self.err.path())
    }

    pub fn signal(&self, signal: Signal) -> &Self {
        kill_process(Pid::from_child(self.child.as_ref().unwrap()), signal).unwrap();
        self
    }

    pub fn finish(mut self) -> Finished {
        let code = self.child.take().unwrap().wait().unwrap().code();
        Finished { code, stdout: text(self.out.path()), stderr: text(self.err.path()) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

pub struct Finished {
    code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    fn all(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub fn code(self, expected: i32) -> Self {
        assert_eq!(self.code, Some(expected), "{}", self.all());
        self
    }

    #[track_caller]
    pub fn says(self, wanted: &str) -> Self {
        assert!(self.all().contains(wanted), "`{wanted}` is not in:\n{}", self.all());
        self
    }

    #[track_caller]
    pub fn never_says(self, unwanted: &str) -> Self {
        assert!(!self.all().contains(unwanted), "`{unwanted}` is in:\n{}", self.all());
        self
    }

    /// Asserts that these are all the lines that steps began with `> `, in order and without that mark.
    #[track_caller]
    pub fn marks(self, expected: &[&str]) -> Self {
        let all = self.all();
        assert_eq!(
            all.lines().filter_map(|line| line.strip_prefix("> ")).collect::<Vec<_>>(),
            expected,
            "{all}"
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in:\n{}", self.all()))
    }

    /// Returns the id of the first cell's run.
    #[track_caller]
    pub fn run(&self) -> String {
        self.json()["cells"][0]["run"].as_str().unwrap().into()
    }

    /// Returns the digest of the first cell's root filesystem, and fails if it has none.
    #[track_caller]
    pub fn rootfs(&self) -> String {
        self.json()["cells"][0]["rootfs"].as_str().unwrap().into()
    }

    /// Asserts how the first cell's steps ended. Each is written as `outcome`, or as `outcome/conclusion` if those
    /// differ.
    #[track_caller]
    pub fn outcomes(self, expected: &str) -> Self {
        let short =
            |step: &Value| match [&step["outcome"], &step["conclusion"]].map(|word| word.as_str().unwrap()) {
                [outcome, conclusion] if outcome == conclusion => outcome.to_owned(),
                both => both.join("/"),
            };
        let steps: Vec<_> = self.json()["cells"][0]["steps"].as_array().unwrap().iter().map(short).collect();
        assert_eq!(steps.join(" "), expected, "{}", self.all());
        self
    }
}

/// Polls until the condition holds. The time limit only ends a hung test, and measures nothing.
#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(600), "gave up waiting");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Counts the machine's processes that have `marker` in their command line.
pub fn processes_with(marker: &str) -> usize {
    let lines = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
    lines.filter(|line| String::from_utf8_lossy(line).contains(marker)).count()
}
