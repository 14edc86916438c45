//! The sandbox's `systemctl`. Its words and exit codes are systemd's, since packages' scripts read them.

use std::io::{self, Write};
use std::process::Stdio;

use fs_err as fs;
use nix::sys::signal::Signal;
use repro_sandbox::Files;

use crate::arguments::{Arguments, Known};
use crate::install::{self, enablement};
use crate::monitor::manager_variables;
use crate::state::{self, Activity, State};
use crate::transaction::{Transaction, is_of_boot};
use crate::unit::{self, Unit, full_name};
use crate::{complain, fault, journalctl, print, require_root};

const OPTIONS: Known = &[
    "--all -a",
    "--failed",
    "--force -f",
    "--full -l",
    "--global",
    "--job-mode=",
    "--lines -n=",
    "--no-ask-password",
    "--no-block",
    "--no-legend",
    "--no-pager",
    "--no-reload",
    "--now",
    "--output -o=",
    "--plain",
    "--preset-mode=",
    "--property -p=",
    "--quiet -q",
    "--root=",
    "--runtime",
    "--signal -s=",
    "--state=",
    "--system",
    "--type -t=",
    "--user",
    "--value",
    "--version",
    "--wait",
];
const FAILED: u8 = 1;
const NOT_ACTIVE: u8 = 3;
const NO_SUCH_UNIT: u8 = 4;
const NOT_INSTALLED: u8 = 5;
/// How many lines of the log `status` shows.
const STATUS_LINES: usize = 10;

/// The targets that a booted machine has reached.
const REACHED: [&str; 12] = [
    "basic",
    "default",
    "graphical",
    "local-fs",
    "multi-user",
    "network",
    "network-online",
    "paths",
    "remote-fs",
    "sockets",
    "sysinit",
    "timers",
];

struct Systemctl {
    arguments: Arguments,
    files: Files,
}

pub fn run(words: &[String]) -> io::Result<u8> {
    let systemctl =
        Systemctl { arguments: Arguments::parse(words, OPTIONS)?, files: Files::under("/".as_ref())? };
    let arguments = &systemctl.arguments;
    let (verb, operands) =
        arguments.operands.split_first().map_or(("list-units", &[][..]), |(verb, rest)| (verb, rest));
    if arguments.has("--version") {
        print("systemd 252 (repro's sandbox plays its part)")?;
        return Ok(0);
    } else if arguments.has("--global") {
        // That is about units for users' sessions, of which none will start.
        return Ok(0);
    } else if arguments.has("--user") {
        return Err(fault("Failed to connect to bus: repro's sandbox has no manager for users"));
    }
    match verb {
        "is-system-running" => print("running").map(|()| 0),
        "list-units" | "list-unit-files" => systemctl.list(verb == "list-units", operands).map(|()| 0),
        "daemon-reload" | "daemon-reexec" => systemctl.transaction()?.generate().map(|()| 0),
        "set-environment" | "unset-environment" => systemctl.set_variables(operands).map(|()| 0),
        "reset-failed" if operands.is_empty() => {
            systemctl.for_each(verb, &state::units_with(&systemctl.files, "state"))
        }
        _ if operands.is_empty() => {
            Err(fault(format!("`{verb}` needs a unit, or repro's sandbox does not support it")))
        }
        _ => systemctl.for_each(verb, operands),
    }
}

/// Whether the name matches a pattern in which `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == name,
        Some((start, rest)) => name.strip_prefix(start).is_some_and(|after| {
            (0..=after.len()).filter_map(|skipped| after.get(skipped..)).any(|tail| matches(rest, tail))
        }),
    }
}

fn in_background(verb: &str, name: &str) -> io::Result<()> {
    let mut command = repro_sandbox::helper(repro_sandbox::AS_SYSTEM_COMMAND)?;
    command
        .args(["systemctl", verb, "--", name])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command.spawn().map(drop)
}

/// Signals a unit's main process. The signal is a number, or a name with or without `SIG`.
fn kill(state: &State, signal: &str) -> io::Result<()> {
    let signal = match signal.parse::<i32>() {
        Ok(number) => Signal::try_from(number)?,
        Err(_) => format!("SIG{}", signal.trim_start_matches("SIG")).parse()?,
    };
    Ok(nix::sys::signal::kill(
        nix::unistd::Pid::from_raw(state.main.ok_or_else(|| fault("No main process to kill"))?),
        signal,
    )?)
}

impl Systemctl {
    fn transaction(&self) -> io::Result<Transaction<'_>> {
        require_root()?;
        Transaction::new(&self.files)
    }

    fn say(&self, line: &str) -> io::Result<()> {
        if self.arguments.has("--quiet") { Ok(()) } else { print(line) }
    }

    fn state(&self, name: &str) -> State {
        // Scripts ask about targets such as `multi-user.target` to learn whether the machine has booted.
        let is_reached = name.strip_suffix(".target").is_some_and(|stem| REACHED.contains(&stem));
        if is_reached { State::without_monitor(Activity::Active) } else { State::of(&self.files, name) }
    }

    fn for_each(&self, verb: &str, operands: &[String]) -> io::Result<u8> {
        let mut codes = Vec::new();
        for operand in operands {
            let is_file = operand.starts_with('/') && ["enable", "link"].contains(&verb);
            let operand = &if is_file {
                require_root().and_then(|()| install::link(operand.as_ref()))?
            } else {
                operand.clone()
            };
            let names =
                if operand.contains('*') { state::running(&self.files) } else { vec![full_name(operand)] };
            for name in names.iter().filter(|name| !operand.contains('*') || matches(operand, name)) {
                let unit = Unit::load(name);
                let name = unit.as_ref().map_or(name, |unit| &unit.name);
                codes.push(
                    self.query(verb, name, unit.as_ref())
                        .transpose()
                        .unwrap_or_else(|| self.change(verb, name, unit.as_ref()))?,
                );
            }
        }
        // A question about several units succeeds if it does for any.
        let code = if verb.starts_with("is-") { codes.into_iter().min() } else { codes.into_iter().max() };
        Ok(code.unwrap_or(0))
    }

    /// Answers a verb that changes nothing. It returns `None` for any other.
    fn query(&self, verb: &str, name: &str, unit: Option<&Unit>) -> io::Result<Option<u8>> {
        let state = self.state(name);
        let of_activity = if state.is_active() { 0 } else { NOT_ACTIVE };
        Ok(Some(match (verb, unit) {
            ("is-active", _) => self.say(state.words().0).map(|()| of_activity)?,
            ("is-failed", _) => {
                self.say(state.words().0).map(|()| u8::from(state.activity != Activity::Failed))?
            }
            ("show", _) => self.show(name, unit, &state).map(|()| 0)?,
            ("is-enabled" | "cat", None) => {
                complain(format!("No files found for {name}.")).map(|()| FAILED)?
            }
            ("status", None) => {
                complain(format!("Unit {name} could not be found.")).map(|()| NO_SUCH_UNIT)?
            }
            ("is-enabled", Some(unit)) => {
                self.say(enablement(unit))?;
                u8::from(["masked", "disabled"].contains(&enablement(unit)))
            }
            ("cat", Some(unit)) => {
                print(format!("# {}\n{}", unit.path.display(), fs::read_to_string(&unit.path)?))
                    .map(|()| 0)?
            }
            ("status", Some(unit)) => self.status(unit, &state).map(|()| of_activity)?,
            _ => return Ok(None),
        }))
    }

    fn change(&self, verb: &str, name: &str, unit: Option<&Unit>) -> io::Result<u8> {
        let mut transaction = self.transaction()?;
        let state = self.state(name);
        let is_now = self.arguments.has("--now");
        if ["start", "restart", "enable"].contains(&verb) {
            transaction.generate()?;
        }
        let done = match (verb, unit) {
            ("mask" | "unmask", _) => install::set_masked(name, verb == "mask"),
            ("reset-failed", _) if state.activity == Activity::Failed => State::default().save(name),
            ("reset-failed", _) | ("link", Some(_)) => Ok(()),
            ("stop", _) if unit.is_some() || state.is_active() => transaction.stop(name).map(drop),
            ("try-restart" | "condrestart" | "try-reload-or-restart" | "force-reload", _)
                if !state.is_active() =>
            {
                Ok(())
            }
            (_, None) => {
                complain(format!("Failed to {verb} {name}: Unit {name} not found."))?;
                return Ok(NOT_INSTALLED);
            }
            ("start" | "restart", Some(_)) if self.arguments.has("--no-block") => in_background(verb, name),
            ("start", Some(unit)) if self.arguments.has("--wait") => {
                transaction.start(unit).and_then(|()| transaction.await_end(name))
            }
            ("start", Some(unit)) => transaction.start(unit),
            ("kill", Some(_)) => kill(&state, self.arguments.values("--signal").last().unwrap_or("TERM")),
            ("reload", Some(unit)) => transaction.reload(unit),
            ("reload-or-restart" | "try-reload-or-restart" | "force-reload", Some(unit))
                if state.is_active() && unit.get("ExecReload").is_some() =>
            {
                transaction.reload(unit)
            }
            (
                "restart"
                | "try-restart"
                | "condrestart"
                | "reload-or-restart"
                | "try-reload-or-restart"
                | "force-reload",
                Some(unit),
            ) => transaction.restart(unit),
            ("enable" | "reenable" | "preset", Some(unit)) => {
                install::enable(unit).and_then(|()| if is_now { transaction.start(unit) } else { Ok(()) })
            }
            ("disable", Some(unit)) => install::disable(unit)
                .and_then(|()| if is_now { transaction.stop(name).map(drop) } else { Ok(()) }),
            _ => Err(fault(format!("repro's sandbox does not support `systemctl {verb}`"))),
        };
        done.map(|()| 0).or_else(|cause| complain(cause).map(|()| FAILED))
    }

    fn show(&self, name: &str, unit: Option<&Unit>, state: &State) -> io::Result<()> {
        let setting = |key| unit.and_then(|unit| unit.get(key)).unwrap_or_default();
        let properties = [
            ("Id", name.into()),
            ("Description", setting("Description").into()),
            (
                "LoadState",
                unit.map_or("not-found", |unit| if unit.is_masked() { "masked" } else { "loaded" }).into(),
            ),
            ("ActiveState", state.words().0.into()),
            ("SubState", state.words().1.into()),
            ("UnitFileState", unit.map(enablement).unwrap_or_default().into()),
            ("FragmentPath", unit.map(|unit| unit.path.display().to_string()).unwrap_or_default()),
            ("MainPID", state.main.unwrap_or(0).to_string()),
            ("CanReload", if setting("ExecReload").is_empty() { "no" } else { "yes" }.into()),
            ("Result", if state.activity == Activity::Failed { "exit-code" } else { "success" }.into()),
        ];
        let mut wanted: Vec<&str> =
            self.arguments.values("--property").flat_map(|names| names.split(',')).collect();
        if wanted.is_empty() {
            wanted.extend(properties.iter().map(|(key, _)| key));
        }
        wanted.into_iter().try_for_each(|key| {
            let value = properties
                .iter()
                .find(|(known, _)| *known == key)
                .map_or(setting(key), |(_, value): &(_, String)| value);
            if self.arguments.has("--value") { print(value) } else { print(format!("{key}={value}")) }
        })
    }

    fn status(&self, unit: &Unit, state: &State) -> io::Result<()> {
        let (activity, detail) = state.words();
        print(format!(
            "{} {} - {}",
            if state.is_active() { '●' } else { '○' },
            unit.name,
            unit.get("Description").unwrap_or_default()
        ))?;
        print(format!("     Loaded: loaded ({}; {})", unit.path.display(), enablement(unit)))?;
        print(format!("     Active: {activity} ({detail})"))?;
        state.main.map(|main| print(format!("   Main PID: {main}"))).transpose()?;
        print("")?;
        journalctl::print_log(&unit.name, Some(STATUS_LINES)).map(drop)
    }

    fn list(&self, only_started: bool, patterns: &[String]) -> io::Result<()> {
        let names = if only_started {
            state::units_with(&self.files, "state")
        } else {
            Vec::from_iter(unit::installed())
        };
        let is_any = |option: &str, wanted: &[&str]| {
            !self.arguments.has(option)
                || self
                    .arguments
                    .values(option)
                    .flat_map(|all| all.split(','))
                    .any(|one| wanted.contains(&one))
        };
        for unit in names.iter().filter_map(|name| Unit::load(name)).filter(|unit| !is_of_boot(unit)) {
            let (activity, detail) = self.state(&unit.name).words();
            let is_named = patterns.is_empty() || patterns.iter().any(|pattern| matches(pattern, &unit.name));
            let is_chosen = is_any("--type", &[unit.kind()])
                && is_any("--state", &[activity, detail, enablement(&unit)])
                && (!self.arguments.has("--failed") || activity == "failed");
            if !is_named || !is_chosen {
                continue;
            } else if !only_started {
                print(format!("{} {}", unit.name, enablement(&unit)))?;
            } else if activity != "inactive" || self.arguments.has("--all") {
                print(format!(
                    "{} loaded {activity} {detail} {}",
                    unit.name,
                    unit.get("Description").unwrap_or_default()
                ))?;
            }
        }
        Ok(())
    }

    /// Sets variables for all later services. A name alone empties its variable.
    fn set_variables(&self, assignments: &[String]) -> io::Result<()> {
        self.transaction()?;
        let mut file = fs::OpenOptions::new().create(true).append(true).open(manager_variables())?;
        for assignment in assignments {
            let (name, value) = assignment.split_once('=').unwrap_or((assignment, ""));
            writeln!(file, "{name}={}", shlex::try_quote(value).map_err(io::Error::other)?)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_stands_for_any_text() {
        assert!(
            matches("postgresql@*", "postgresql@15-main.service")
                && matches("*sql*.service", "mysql.service")
        );
        assert!(!matches("redis", "redis.service") && !matches("*.socket", "é.service"));
    }
}
