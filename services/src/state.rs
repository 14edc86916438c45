//! The files through which monitors tell of their units. They last as long as the sandbox.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_sandbox::Files;
use serde::{Deserialize, Serialize};

pub const FOLDER: &str = "/run/repro/services";
const MAX_BYTES: u64 = 4 << 10;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    #[default]
    Inactive,
    Activating,
    /// It has started and ended, and waits to be started again.
    Restarting,
    Active,
    Failed,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub activity: Activity,
    /// The id of the unit's monitor, while it has one.
    pub monitor: Option<i32>,
    pub main: Option<i32>,
    /// When the unit became active.
    pub since: Option<jiff::Timestamp>,
}

/// Returns the path of one of a unit's files, such as its `log`.
pub fn file_of(unit: &str, kind: &str) -> PathBuf {
    Path::new(FOLDER).join(format!("{unit}.{kind}"))
}

/// Names the units that have a file of that kind.
pub fn units_with(files: &Files, kind: &str) -> Vec<String> {
    let entries = files.list(FOLDER.as_ref()).unwrap_or_default();
    let unit = |name: &str| Some(name.strip_suffix(kind)?.strip_suffix('.')?.into());
    entries.iter().filter_map(|(name, _)| unit(name.to_str()?)).collect()
}

/// Names the units of a sandbox that are active, in the order in which they started.
pub fn running(files: &Files) -> Vec<String> {
    let states = units_with(files, "state").into_iter().map(|unit| (State::of(files, &unit), unit));
    let mut active: Vec<_> = states.filter(|(state, _)| state.activity == Activity::Active).collect();
    active.sort_by_key(|(state, _)| state.since);
    active.into_iter().map(|(_, unit)| unit).collect()
}

/// Names a unit of a sandbox that has failed.
pub fn failed(files: &Files) -> Option<String> {
    units_with(files, "state").into_iter().find(|unit| State::of(files, unit).activity == Activity::Failed)
}

/// Adds a line to a unit's log.
pub fn log(unit: &str, line: &str) -> io::Result<()> {
    let time = jiff::Timestamp::now().strftime("%b %d %H:%M:%S");
    open_log(unit)?.write_all(format!("{time} {} systemd[1]: {line}\n", repro_sandbox::HOSTNAME).as_bytes())
}

pub fn open_log(unit: &str) -> io::Result<fs::File> {
    fs::OpenOptions::new().create(true).append(true).open(file_of(unit, "log"))
}

impl State {
    /// Reads a unit's state. One whose monitor was killed has failed.
    pub fn of(files: &Files, unit: &str) -> Self {
        let read = || {
            let text = files.read(&file_of(unit, "state"), MAX_BYTES).unwrap_or_default();
            serde_json::from_slice::<Self>(&text).unwrap_or_default()
        };
        let state = read();
        if state.monitor.is_none_or(|monitor| files.metadata(format!("/proc/{monitor}").as_ref()).is_ok()) {
            return state;
        }
        // The monitor may have written its last state since the first look.
        Some(read())
            .filter(|last| last.monitor != state.monitor)
            .unwrap_or(Self::without_monitor(Activity::Failed))
    }

    pub fn without_monitor(activity: Activity) -> Self {
        Self { activity, monitor: None, main: None, since: Some(jiff::Timestamp::now()) }
    }

    pub fn save(&self, unit: &str) -> io::Result<()> {
        let new = file_of(unit, "new");
        fs::write(&new, serde_json::to_vec(self)?)?;
        fs::rename(new, file_of(unit, "state"))
    }

    pub fn is_active(&self) -> bool {
        self.activity == Activity::Active
    }

    /// Returns systemd's words for the state, and for its detail.
    pub fn words(&self) -> (&'static str, &'static str) {
        match self.activity {
            Activity::Inactive => ("inactive", "dead"),
            Activity::Activating => ("activating", "start"),
            Activity::Restarting => ("activating", "auto-restart"),
            Activity::Active if self.main.is_some() => ("active", "running"),
            Activity::Active => ("active", "exited"),
            Activity::Failed => ("failed", "failed"),
        }
    }
}
