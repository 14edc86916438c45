//! Exit codes, and errors as the user sees them.

use repro_core::Error;
use repro_model::LockError;
use serde_json::json;

use crate::ui::{self, Out};

pub const SUCCESS: u8 = 0;
/// A cell failed, or a check found something.
pub const FAILED: u8 = 1;
pub const BAD_INPUT: u8 = 2;
/// The environment or the machine failed.
pub const MACHINE: u8 = 3;
pub const INTERRUPTED: u8 = 130;

const MAKE_ROOM: &str = "make room, for one with `repro store gc --max-size SIZE`";

/// A command's exit code, or why it could not do its work.
pub type Exit = Result<u8, Failure>;

pub struct Failure(Error);

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl Failure {
    pub fn of_server(error: repro_server::Error) -> Self {
        match error {
            repro_server::Error::Invalid(message) => Self(Error::input(message)),
            other => Self(Error::Machine(other.to_string())),
        }
    }

    /// Prints the error, and returns the exit code for it.
    pub fn report(self, as_json: bool) -> u8 {
        let (code, hint) = show(&self.0);
        if as_json {
            Out::Stdout
                .json(&json!({"error": {"message": self.0.to_string(), "hint": hint, "exit_code": code}}));
        }
        code
    }
}

/// Prints the error, and returns its exit code and its hint.
pub fn show(error: &Error) -> (u8, Option<String>) {
    let (code, hint) = classify(error);
    let accept = match error {
        Error::Moved { name, .. } => shlex::try_quote(name)
            .ok()
            .map(|name| format!("to accept the change, run `repro lock --update {name}`")),
        _ => None,
    };
    let hint = accept.or(hint.map(String::from));
    match error {
        Error::Workflow(file, diagnostic) => ui::diagnostic(file, diagnostic),
        error => ui::error(&error.to_string(), hint.as_deref()),
    }
    (code, hint)
}

pub fn code_of(error: &Error) -> u8 {
    classify(error).0
}

pub fn classify(error: &Error) -> (u8, Option<&str>) {
    use repro_cache::Error as Store;
    use repro_envs::Error as Env;
    match error {
        Error::Input { hint, .. } => (BAD_INPUT, hint.as_deref()),
        Error::Workflow(_, diagnostic) => (BAD_INPUT, diagnostic.hint.as_deref()),
        Error::Environment(Env::InvalidMirror(_)) => (BAD_INPUT, None),
        Error::Environment(Env::Lock(LockError::Conflict(_))) => {
            (BAD_INPUT, Some("run `repro lock`, which joins both sides"))
        }
        Error::Environment(Env::Lock(LockError::Newer(_))) => (BAD_INPUT, Some("upgrade repro")),
        Error::Environment(Env::Lock(_)) => {
            (BAD_INPUT, Some("restore it with git, or delete it and run `repro lock`"))
        }
        Error::Environment(Env::NotLocked(_)) => (
            MACHINE,
            Some(
                "run `repro lock`, and commit the result. What that does not foresee, a build without --locked pins",
            ),
        ),
        Error::Environment(Env::Offline(_)) => (MACHINE, Some("build the cell once without --offline")),
        Error::Environment(Env::Download { url, .. }) if url.contains("/repodata.json") => {
            (MACHINE, Some("check the network, or replace the channels with `channels` in repro.toml"))
        }
        Error::Unfetched { .. } => (
            MACHINE,
            Some(
                "check the network, pass --secret GITHUB_TOKEN if it is private, or replace or skip an action under [actions] in repro.toml",
            ),
        ),
        Error::Gone(_) => (
            MACHINE,
            Some(
                "check the network and your own indexes, or ask for a full bundle from a machine that has the run",
            ),
        ),
        Error::NoGpus(_) => (MACHINE, Some("pass --gpus none to run without any")),
        Error::Environment(Env::Image { .. }) => (
            MACHINE,
            Some(
                "check the name, the network and the login, or give it a stand-in under [images] in repro.toml",
            ),
        ),
        Error::Interrupted => (INTERRUPTED, None),
        Error::Sandbox(repro_sandbox::Error::NoCgroup(_)) => (
            MACHINE,
            Some(
                "run it as `systemd-run --user --scope repro ...`, which needs version 2 of cgroups, or as root",
            ),
        ),
        Error::Sandbox(repro_sandbox::Error::Setup { .. }) => {
            (MACHINE, Some("`repro doctor` gives the remedy"))
        }
        Error::Environment(Env::Download { .. } | Env::Untrusted { .. } | Env::WrongDigest { .. }) => (
            MACHINE,
            Some("check the network and the mirror, which the manual's page on commands says how to choose"),
        ),
        Error::Store(Store::NewerFormat { .. }) => {
            (MACHINE, Some("upgrade repro, or set REPRO_HOME to another folder"))
        }
        Error::Store(Store::InvalidBundle { .. } | Store::NoInputs(_)) => (BAD_INPUT, None),
        Error::Store(Store::Remote { .. }) => (MACHINE, None),
        Error::Store(error) if error.is_disk_full() => (MACHINE, Some(MAKE_ROOM)),
        Error::Io(cause) if repro_cache::lacks_room(cause) => (MACHINE, Some(MAKE_ROOM)),
        Error::Store(Store::Damaged(_) | Store::Missing(_)) => {
            (MACHINE, Some("run `repro store verify --repair`"))
        }
        Error::Store(_) => (MACHINE, Some("the store is in REPRO_HOME, which `repro doctor` checks")),
        Error::Git { .. }
        | Error::Moved { .. }
        | Error::StartAgain(_)
        | Error::Io(_)
        | Error::Machine(_)
        | Error::Environment(_)
        | Error::Sandbox(_) => (MACHINE, None),
    }
}
