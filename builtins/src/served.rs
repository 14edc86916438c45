//! Decides how each `uses:` runs: as a built-in action, from the action's files, in an image, or not at all.

use repro_workflow::{ActionRef, Diagnostic, Step, StepBody};

use crate::actions::BUILT_IN;
use crate::skipped::{ON_GITHUB, REPORTS, why_skipped};
use crate::{Action, repository_of};

const BY_REPRO_TOML: &str = "skipped by repro.toml";

/// The actions that work only with BuildKit, or with an emulator in the kernel.
const NEED_DOCKER: [&str; 2] = ["docker/bake-action", "uraimo/run-on-arch-action"];

/// The built-in actions that records of format 1 ran from their files.
const FROM_FILES_IN_FORMAT_1: &[&str] =
    &["actions/setup-go", "actions/setup-java", "pnpm/action-setup", "ruby/setup-ruby"];
/// The built-in actions that need the runner's `rustup`.
const NEED_RUNNER: &[&str] =
    &["actions-rs/toolchain", "actions-rust-lang/setup-rust-toolchain", "dtolnay/rust-toolchain"];

/// Says how repro runs one `uses:`.
pub enum Served {
    BuiltIn(&'static dyn Action),
    /// The step is skipped, for this reason.
    Skipped(String),
    NeedsDocker,
    /// `docker://NAME`.
    Image(String),
    Files(ActionLocation),
}

impl Served {
    pub fn is_skipped_by_user(&self) -> bool {
        matches!(self, Self::Skipped(why) if why == BY_REPRO_TOML)
    }
}

/// Where an action's files are.
#[derive(Debug, Clone, PartialEq)]
pub enum ActionLocation {
    Workspace(String),
    /// A folder in the same repository as the file that names the action (`$/folder`).
    Beside(String),
    /// A folder of the project, which `repro.toml` names.
    Replaced(String),
    Remote {
        repository: String,
        git_ref: String,
        folder: String,
    },
}

impl ActionLocation {
    pub fn remote(name: &str, git_ref: &str) -> Self {
        let parts: Vec<&str> = name.split('/').filter(|part| !part.is_empty()).collect();
        let (repository, folder) = parts.split_at(parts.len().min(2));
        Self::Remote { repository: repository.join("/"), git_ref: git_ref.into(), folder: folder.join("/") }
    }

    /// Resolves a location that a step of the composite action at `outer` names.
    pub fn named_by(self, outer: Option<&Self>) -> Self {
        match (self, outer) {
            (Self::Beside(folder), Some(Self::Remote { repository, git_ref, .. })) => {
                Self::remote(&format!("{repository}/{folder}"), git_ref)
            }
            (place, _) => place,
        }
    }
}

/// Decides how an action runs. `replacements` is the `[actions]` table of `repro.toml`, where the longest matching name
/// wins.
pub fn served(action: &ActionRef, replacements: &[(String, String)]) -> Served {
    let whole = action.to_string().to_lowercase();
    let is_named = |name: &str| {
        whole.strip_prefix(&name.to_lowercase()).is_some_and(|rest| rest.is_empty() || rest.starts_with('@'))
    };
    let is_within = |name: &&str| is_named(name) || whole.starts_with(&format!("{}/", name.to_lowercase()));
    match (replacements.iter().filter(|(name, _)| is_named(name)).max_by_key(|(name, _)| name.len()), action)
    {
        (Some((_, word)), _) if word == "skip" => Served::Skipped(BY_REPRO_TOML.into()),
        (Some((_, folder)), _) => Served::Files(ActionLocation::Replaced(folder.clone())),
        (_, ActionRef::Local(path)) if let Some(folder) = path.strip_prefix("$/") => {
            Served::Files(ActionLocation::Beside(folder.into()))
        }
        (_, ActionRef::Local(path)) => Served::Files(ActionLocation::Workspace(path.replace('\\', "/"))),
        (_, ActionRef::Docker(image)) => Served::Image(image.clone()),
        _ if let Some((_, action)) = BUILT_IN.iter().find(|(name, _)| is_named(name)) => {
            Served::BuiltIn(*action)
        }
        // This is repro's own replacement for `actions/cache`, under any owner.
        (_, ActionRef::Remote { name, git_ref })
            if let Some((_, rest)) = name.split_once("/repro/actions/cache")
                && ["", "/restore", "/save"].contains(&rest) =>
        {
            served(&ActionRef::Remote { name: format!("actions/cache{rest}"), git_ref: git_ref.clone() }, &[])
        }
        (_, ActionRef::Remote { name, .. }) if let Some(why) = why_skipped(name) => not_run(why),
        _ if NEED_DOCKER.iter().any(is_within) => Served::NeedsDocker,
        (_, ActionRef::Remote { name, git_ref }) => Served::Files(ActionLocation::remote(name, git_ref)),
    }
}

/// Decides as [`served`] does, for a job that starts from an image, and so has none of the runner's tools.
pub fn served_in_image(action: &ActionRef, replacements: &[(String, String)]) -> Served {
    match (served(action, replacements), action) {
        (Served::BuiltIn(_), ActionRef::Remote { name, git_ref })
            if NEED_RUNNER.iter().any(|known| known.eq_ignore_ascii_case(name)) =>
        {
            Served::Files(ActionLocation::remote(name, git_ref))
        }
        (served, _) => served,
    }
}

/// Decides as [`served`] did for records of format 1, which skipped or downloaded some actions that are now built in.
pub fn served_in_format_1(action: &ActionRef, replacements: &[(String, String)]) -> Served {
    match (served_in_image(action, replacements), action) {
        (Served::BuiltIn(built_in), ActionRef::Remote { name, .. }) if built_in.acts_on_github() => {
            not_run(if repository_of(name).ends_with("/delete-artifact") { ON_GITHUB } else { REPORTS })
        }
        (Served::BuiltIn(_), ActionRef::Remote { name, git_ref })
            if FROM_FILES_IN_FORMAT_1.iter().any(|known| known.eq_ignore_ascii_case(name)) =>
        {
            Served::Files(ActionLocation::remote(name, git_ref))
        }
        (served, _) => served,
    }
}

fn not_run(why: &str) -> Served {
    Served::Skipped(format!("not run locally: {why}"))
}

/// Returns the error for a step whose action needs more of Docker than repro has.
pub fn needs_docker(step: &Step) -> Diagnostic {
    let (span, action) = match &step.body {
        StepBody::Uses { action, .. } => (action.span, action.value.to_string()),
        _ => (step.span, step.written_name.clone()),
    };
    Diagnostic::error(span, format!("the action {action} needs BuildKit or emulation, which repro lacks"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_runs_a_newly_built_in_action_from_its_files() {
        for name in FROM_FILES_IN_FORMAT_1 {
            let action = ActionRef::Remote { name: name.to_uppercase(), git_ref: "v1".into() };
            assert!(matches!(served(&action, &[]), Served::BuiltIn(_)), "{name}");
            assert!(matches!(served_in_format_1(&action, &[]), Served::Files(_)), "{name}");
        }
    }
}
