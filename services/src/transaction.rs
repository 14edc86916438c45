//! Starts and stops units, together with those that they depend on or that depend on them.

use std::collections::HashSet;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use fs_err as fs;
use repro_sandbox::{AS_SYSTEM_COMMAND, Files};
use rustix::process::{Pid, Signal, kill_process};

use crate::state::{self, Activity, State};
use crate::unit::{GENERATED_UNITS, Unit};
use crate::{MONITOR, complain, fault};

const TICK: Duration = Duration::from_millis(5);
const GENERATORS: &str = "/usr/lib/systemd/system-generators";

/// Whether the unit is a part of booting, which counts as done.
pub fn is_of_boot(unit: &Unit) -> bool {
    !["service", "socket", "timer", "path"].contains(&unit.kind()) || unit.name.starts_with("systemd-")
}

pub struct Transaction<'a> {
    files: &'a Files,
    /// The units that have been dealt with, so that a cycle among them ends.
    seen: HashSet<String>,
}

impl<'a> Transaction<'a> {
    pub fn new(files: &'a Files) -> io::Result<Self> {
        fs::create_dir_all(state::FOLDER)?;
        fs::set_permissions(state::FOLDER, PermissionsExt::from_mode(0o755))?;
        Ok(Self { files, seen: HashSet::new() })
    }

    /// Runs packages' generators, such as the one that lists PostgreSQL's clusters. systemd's own are about booting.
    pub fn generate(&self) -> io::Result<()> {
        fs::remove_dir_all(GENERATED_UNITS).ok();
        fs::create_dir_all(GENERATED_UNITS)?;
        for generator in fs::read_dir(GENERATORS).into_iter().flatten().flatten() {
            if !generator.file_name().to_string_lossy().starts_with("systemd-") {
                Command::new(generator.path()).args([GENERATED_UNITS; 3]).stdin(Stdio::null()).status().ok();
            }
        }
        Ok(())
    }

    fn state(&self, unit: &str) -> State {
        State::of(self.files, unit)
    }

    pub fn start(&mut self, unit: &Unit) -> io::Result<()> {
        let name = &unit.name;
        if unit.is_masked() {
            return Err(fault(format!("Unit {name} is masked.")));
        } else if !self.seen.insert(name.clone()) {
            return Ok(());
        }
        for key in ["Requires", "BindsTo", "Wants"] {
            let others = unit.dependencies(key).into_iter().filter_map(|other| Unit::load(&other));
            for other in others.filter(|other| !is_of_boot(other)) {
                match self.start(&other) {
                    Err(cause) if key == "Wants" => complain(cause)?,
                    started => started?,
                }
            }
        }
        if self.state(name).is_active() || is_of_boot(unit) {
            return Ok(());
        } else if let Some(assertion) = unit.unmet_condition("Assert") {
            return Err(fault(format!("Assertion failed on job for {name}: {assertion}")));
        } else if let Some(condition) = unit.unmet_condition("Condition") {
            return state::log(
                name,
                &format!("{name} was skipped because of an unmet condition check ({condition})."),
            );
        }
        match unit.kind() {
            "service" => self.start_service(name),
            "socket" => {
                // Nothing waits on a socket for its first client, so its service starts now.
                let service = unit.get("Service").map_or(format!("{}.service", unit.stem()), String::from);
                let absent =
                    || fault(format!("repro's sandbox cannot start {name}, since there is no {service}"));
                self.start(&Unit::load(&service).ok_or_else(absent)?)?;
                State::without_monitor(Activity::Active).save(name)
            }
            _ => complain(format!("note: {name} never fires in repro's sandbox")),
        }
    }

    fn start_service(&self, name: &str) -> io::Result<()> {
        let mut started = None;
        if self.state(name).monitor.is_none() {
            let mut command = repro_sandbox::helper(AS_SYSTEM_COMMAND)?;
            command.args([MONITOR, name]).env_clear().current_dir("/");
            let errors = state::open_log(name)?.into_parts().0;
            State::without_monitor(Activity::Activating).save(name)?;
            started = Some(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors).spawn()?);
        }
        loop {
            let has_ended =
                started.as_mut().is_some_and(|monitor| monitor.try_wait().is_ok_and(|exit| exit.is_some()));
            match self.state(name).activity {
                // A unit that crashes at once may be active only between two looks.
                Activity::Active | Activity::Restarting | Activity::Inactive => return Ok(()),
                Activity::Activating if !has_ended => std::thread::sleep(TICK),
                Activity::Activating | Activity::Failed => {
                    State::without_monitor(Activity::Failed).save(name)?;
                    return Err(fault(format!(
                        "Job for {name} failed. See \"journalctl -u {name}\" for details."
                    )));
                }
            }
        }
    }

    /// Waits until a service has ended, and fails if it did.
    pub fn await_end(&self, name: &str) -> io::Result<()> {
        while self.state(name).monitor.is_some() {
            std::thread::sleep(TICK);
        }
        match self.state(name).activity {
            Activity::Failed => {
                Err(fault(format!("{name} has failed. See \"journalctl -u {name}\" for details.")))
            }
            _ => Ok(()),
        }
    }

    /// Names the active units that have one of these settings about this unit.
    fn dependents(&self, name: &str, keys: &[&str]) -> Vec<String> {
        let depends =
            |other: &Unit| keys.iter().any(|key| other.dependencies(key).iter().any(|wanted| wanted == name));
        let active = state::running(self.files).into_iter();
        active.filter(|other| Unit::load(other).is_some_and(|other| depends(&other))).collect()
    }

    /// Stops the unit, and returns the names of all units that were stopped for it.
    pub fn stop(&mut self, name: &str) -> io::Result<Vec<String>> {
        let mut stopped = Vec::new();
        if !self.seen.insert(name.into()) {
            return Ok(stopped);
        }
        for dependent in self.dependents(name, &["PartOf", "Requires", "BindsTo"]) {
            stopped.extend(self.stop(&dependent)?);
        }
        let state = self.state(name);
        if let Some(monitor) = state.monitor.and_then(Pid::from_raw) {
            kill_process(monitor, Signal::TERM)?;
            // The process itself must be gone too, or the sandbox would still count as busy.
            while rustix::process::test_kill_process(monitor).is_ok() {
                // If this very process started the monitor, it must also reap it.
                rustix::process::waitpid(Some(monitor), rustix::process::WaitOptions::NOHANG).ok();
                std::thread::sleep(TICK);
            }
        } else if state.is_active() {
            State::without_monitor(Activity::Inactive).save(name)?;
        }
        stopped.extend(state.is_active().then(|| name.into()));
        Ok(stopped)
    }

    pub fn restart(&mut self, unit: &Unit) -> io::Result<()> {
        self.seen.clear();
        let stopped = self.stop(&unit.name)?;
        self.seen.clear();
        self.start(unit)?;
        stopped.iter().rev().filter_map(|name| Unit::load(name)).try_for_each(|other| self.start(&other))
    }

    pub fn reload(&mut self, unit: &Unit) -> io::Result<()> {
        let name = &unit.name;
        let Some(monitor) = self.state(name).monitor.and_then(Pid::from_raw) else {
            return Err(fault(format!("{name} is not active, cannot reload.")));
        };
        if unit.all("ExecReload").is_empty() {
            return Err(fault(format!("Job type reload is not applicable for unit {name}.")));
        } else if !self.seen.insert(name.clone()) {
            return Ok(());
        }
        let outcome = state::file_of(name, "reloaded");
        fs::remove_file(&outcome).ok();
        kill_process(monitor, Signal::HUP)?;
        while !outcome.exists() && self.state(name).monitor.is_some() {
            std::thread::sleep(TICK);
        }
        let complaint = fs::read_to_string(outcome)?;
        if !complaint.is_empty() {
            return Err(fault(format!("Job for {name} failed: {complaint}")));
        }
        let followers = self.dependents(name, &["ReloadPropagatedFrom"]);
        followers.iter().filter_map(|other| Unit::load(other)).try_for_each(|other| self.reload(&other))
    }
}
