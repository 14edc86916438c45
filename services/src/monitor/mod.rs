//! The process that starts one service, watches it and stops it. SIGTERM asks it to stop, and SIGHUP to reload.

mod children;
mod launch;

use std::io;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use rustix::process::{Pid, WaitStatus};

use self::children::{Children, descendants, parse_pid};
use self::launch::Launcher;
pub use self::launch::manager_variables;
use crate::fault;
use crate::state::{self, Activity, State};
use crate::unit::Unit;

/// These are systemd's defaults.
const TIMEOUT: Duration = Duration::from_secs(90);
const RESTART_DELAY: Duration = Duration::from_millis(100);
const MAX_STARTS: usize = 5;
const STARTS_WITHIN: Duration = Duration::from_secs(10);
/// How often to look for a PID file, or for the end of processes that are not this one's children.
const TICK: Duration = Duration::from_millis(20);

pub fn run(arguments: &[String]) -> io::Result<u8> {
    // A descriptor of apt's that stayed open here would keep apt waiting.
    repro_sandbox::drop_inheritance()?;
    rustix::process::setsid()?;
    let name = arguments.first().ok_or_else(|| fault("no unit was given"))?;
    let unit = Unit::load(name).ok_or_else(|| fault(format!("Unit {name} not found.")))?;
    let mut children = Children::new(&state::file_of(name, "notify"))?;
    let mut starts: Vec<Instant> = Vec::new();
    let activity = loop {
        starts.retain(|start| start.elapsed() < STARTS_WITHIN);
        starts.push(Instant::now());
        let (has_started, ended) = Monitor::run_once(&unit, &mut children);
        if let Err(cause) = &ended {
            state::log(name, &format!("{name}: Failed: {cause}"))?;
        }
        let restarts = match unit.get("Restart") {
            Some("always") => true,
            Some("on-success") => ended.is_ok(),
            Some("on-failure" | "on-abnormal" | "on-abort") => ended.is_err(),
            _ => false,
        };
        let delay = unit.duration("RestartSec").unwrap_or(RESTART_DELAY);
        let may_restart = restarts && has_started && starts.len() < MAX_STARTS;
        if may_restart {
            let monitor = Some(rustix::process::getpid().as_raw_pid());
            State { monitor, ..State::without_monitor(Activity::Restarting) }.save(name)?;
        }
        if !may_restart || children.wait_until(Some(Instant::now() + delay), Children::must_stop) {
            break if ended.is_ok() { Activity::Inactive } else { Activity::Failed };
        }
    };
    State::without_monitor(activity).save(name)?;
    Ok(0)
}

struct Monitor<'a> {
    unit: &'a Unit,
    children: &'a mut Children,
    launcher: Launcher<'a>,
}

/// Judges how a command ended. As for systemd, the signals that ask a main process to stop are no failure.
fn check(unit: &Unit, status: WaitStatus, what: &str, is_main: bool) -> io::Result<()> {
    const CLEAN: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM, Signal::SIGPIPE];
    match (status.exit_status(), status.terminating_signal()) {
        (Some(code), _) if code == 0 || unit.words("SuccessExitStatus").contains(&code.to_string()) => Ok(()),
        (_, Some(signal)) if is_main && CLEAN.iter().any(|clean| *clean as i32 == signal) => Ok(()),
        (Some(code), _) => Err(fault(format!("{what} exited with status {code}"))),
        (_, signal) => Err(fault(format!("{what} was killed by signal {}", signal.unwrap_or(0)))),
    }
}

fn send(processes: impl IntoIterator<Item = Pid>, signal: Signal) {
    for process in processes {
        // It may have ended by now.
        kill(nix::unistd::Pid::from_raw(process.as_raw_pid()), signal).ok();
    }
}

impl<'a> Monitor<'a> {
    /// Takes the service from its start to its end. Returns whether it started, and how it ended.
    fn run_once(unit: &'a Unit, children: &'a mut Children) -> (bool, io::Result<()>) {
        children.main = None;
        children.is_ready = false;
        children.exits.clear();
        let mut monitor = match Launcher::new(unit) {
            Ok(launcher) => Self { unit, children, launcher },
            Err(cause) => return (false, Err(cause)),
        };
        let started = monitor.start();
        let has_started = started.is_ok();
        let ended = started.and_then(|()| monitor.watch());
        let stopped = monitor.stop(has_started);
        (has_started, ended.and(stopped))
    }

    fn kind(&self) -> &'a str {
        self.unit.get("Type").unwrap_or(if self.unit.all("ExecStart").is_empty() {
            "oneshot"
        } else {
            "simple"
        })
    }

    fn deadline(&self, key: &str) -> Option<Instant> {
        let key = [key, "TimeoutSec"].into_iter().find(|key| self.unit.get(key).is_some());
        let default = Some(TIMEOUT).filter(|_| self.kind() != "oneshot");
        key.map_or(default, |key| self.unit.duration(key)).map(|timeout| Instant::now() + timeout)
    }

    fn report(&self, activity: Activity) -> io::Result<()> {
        let main = self.children.main.filter(|_| self.children.main_exit().is_none()).map(Pid::as_raw_pid);
        State {
            monitor: Some(rustix::process::getpid().as_raw_pid()),
            main,
            ..State::without_monitor(activity)
        }
        .save(&self.unit.name)
    }

    fn log(&self, verb: &str) -> io::Result<()> {
        let description = self.unit.get("Description").map(|text| format!(" - {text}")).unwrap_or_default();
        state::log(&self.unit.name, &format!("{verb} {}{description}.", self.unit.name))
    }

    /// Runs the commands of a setting, one after the other.
    fn run_all(&mut self, key: &str, deadline: Option<Instant>) -> io::Result<()> {
        if let Some(main) = self.children.main {
            self.launcher.variables.insert("MAINPID".into(), main.as_raw_pid().to_string());
        }
        for text in self.unit.all(key) {
            let (process, may_fail) = self.launcher.spawn(key, text)?;
            if !self.children.wait_until(deadline, |children| children.exits.contains_key(&process)) {
                return Err(fault(format!("{key} timed out")));
            } else if !may_fail {
                check(self.unit, self.children.exits[&process], key, false)?;
            }
        }
        Ok(())
    }

    fn start(&mut self) -> io::Result<()> {
        self.report(Activity::Activating)?;
        self.log("Starting")?;
        let deadline = self.deadline("TimeoutStartSec");
        self.run_all("ExecStartPre", deadline)?;
        match self.kind() {
            "oneshot" => self.run_all("ExecStart", deadline)?,
            "forking" => {
                self.run_all("ExecStart", deadline)?;
                self.children.main = self.find_main(deadline)?;
            }
            kind => self.start_main(kind.starts_with("notify"), deadline)?,
        }
        self.run_all("ExecStartPost", deadline)?;
        self.log("Started")
    }

    fn start_main(&mut self, notifies: bool, deadline: Option<Instant>) -> io::Result<()> {
        if notifies {
            let socket = state::file_of(&self.unit.name, "notify");
            self.launcher.variables.insert("NOTIFY_SOCKET".into(), socket.to_string_lossy().into());
        }
        let text = self.unit.get("ExecStart").ok_or_else(|| fault("it has no ExecStart"))?;
        self.children.main = Some(self.launcher.spawn("ExecStart", text)?.0);
        let is_decided =
            |children: &Children| children.is_ready || children.main_exit().is_some() || children.must_stop();
        if !notifies || self.children.wait_until(deadline, is_decided) && self.children.is_ready {
            return Ok(());
        }
        self.children
            .main_exit()
            .map(|status| check(self.unit, status, "the main process", false))
            .transpose()?;
        Err(fault("it never said that it is ready"))
    }

    /// Finds the process that a forking service has left.
    fn find_main(&mut self, deadline: Option<Instant>) -> io::Result<Option<Pid>> {
        let Some(file) = self.unit.get("PIDFile") else {
            return Ok(descendants()
                .first()
                .copied()
                .filter(|_| self.unit.flag("GuessMainPID") != Some(false)));
        };
        // The file may be written a moment after the first process has exited.
        loop {
            let running = descendants();
            let text = std::fs::read_to_string(std::path::Path::new("/run").join(file)).unwrap_or_default();
            if let Some(main) = text.lines().next().and_then(parse_pid).filter(|main| running.contains(main))
            {
                return Ok(Some(main));
            } else if running.is_empty() || deadline.is_some_and(|deadline| deadline < Instant::now()) {
                return Err(fault(format!("{file} names no process of the service")));
            }
            self.children.wait_until(Some(Instant::now() + TICK), |_| false);
        }
    }

    /// Returns when the service has ended, or is to be stopped.
    fn watch(&mut self) -> io::Result<()> {
        let remains = self.unit.flag("RemainAfterExit") == Some(true);
        if self.children.main.is_none() && !remains {
            return Ok(());
        }
        loop {
            self.report(Activity::Active)?;
            let is_running = self.children.main_exit().is_none();
            let has_news = |children: &Children| {
                children.must_stop() || children.must_reload() || is_running && children.main_exit().is_some()
            };
            self.children.wait_until(None, has_news);
            if self.children.must_stop() {
                return Ok(());
            } else if self.children.take_reload() {
                let reloaded = self.run_all("ExecReload", self.deadline("TimeoutStartSec"));
                let outcome = reloaded.err().map(|cause| cause.to_string()).unwrap_or_default();
                fs_err::write(state::file_of(&self.unit.name, "new"), outcome)?;
                fs_err::rename(
                    state::file_of(&self.unit.name, "new"),
                    state::file_of(&self.unit.name, "reloaded"),
                )?;
            } else if let Some(status) = self.children.main_exit() {
                check(self.unit, status, "the main process", true)?;
                if !remains {
                    return Ok(());
                }
            }
        }
    }

    fn stop(&mut self, has_started: bool) -> io::Result<()> {
        let deadline = self.deadline("TimeoutStopSec").or(Some(Instant::now() + TIMEOUT));
        let asked = if has_started { self.run_all("ExecStop", deadline) } else { Ok(()) };
        let signal =
            self.unit.get("KillSignal").and_then(|name| name.parse().ok()).unwrap_or(Signal::SIGTERM);
        let main =
            |children: &Children| Vec::from_iter(children.main.filter(|_| children.main_exit().is_none()));
        let mode = self.unit.get("KillMode").unwrap_or("control-group");
        let asked_to_end = |children: &Children| match mode {
            "none" => Vec::new(),
            "control-group" => descendants(),
            _ => main(children),
        };
        send(asked_to_end(self.children), signal);
        while !self
            .children
            .wait_until(Some(Instant::now() + TICK), |children| asked_to_end(children).is_empty())
            && deadline.is_some_and(|deadline| Instant::now() < deadline)
        {}
        let left = |children: &Children| if mode == "mixed" { descendants() } else { asked_to_end(children) };
        send(left(self.children), Signal::SIGKILL);
        self.children.wait_until(Some(Instant::now() + STARTS_WITHIN), |children| left(children).is_empty());
        let finished = self.run_all("ExecStopPost", Some(Instant::now() + TIMEOUT));
        self.log("Stopped")?;
        asked.and(finished)
    }
}
