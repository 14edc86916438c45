//! How each `uses:` is served.

use repro_workflow::ActionRef;

use super::skipped::{ON_GITHUB, REPORTS, why_skipped};
use super::{Action, BUILT_IN};
use crate::github::repository_of;

const BY_REPRO_TOML: &str = "skipped by repro.toml";

/// These drive a Docker daemon.
const OF_DOCKER: [&str; 4] =
    ["docker/bake-action", "uraimo/run-on-arch-action", "addnab/docker-run-action", "google/oss-fuzz"];

pub enum Served {
    BuiltIn(&'static dyn Action),
    Skipped(String),
    NeedsDocker,
    /// `docker://NAME`.
    Image(String),
    Files(Place),
}

impl Served {
    pub fn is_skipped_by_user(&self) -> bool {
        matches!(self, Self::Skipped(why) if why == BY_REPRO_TOML)
    }
}

/// Where an action's files are.
#[derive(Debug, Clone, PartialEq)]
pub enum Place {
    Workspace(String),
    /// In the repository of the file that names it.
    Beside(String),
    /// A folder of the project, which `repro.toml` names.
    Replaced(String),
    Remote {
        repository: String,
        git_ref: String,
        folder: String,
    },
}

impl Place {
    pub fn remote(name: &str, git_ref: &str) -> Self {
        let parts: Vec<&str> = name.split('/').filter(|part| !part.is_empty()).collect();
        let (repository, folder) = parts.split_at(parts.len().min(2));
        Self::Remote { repository: repository.join("/"), git_ref: git_ref.into(), folder: folder.join("/") }
    }

    /// Where this is, as a step of the action at `outer` means it.
    pub fn named_by(self, outer: Option<&Self>) -> Self {
        match (self, outer) {
            (Self::Beside(folder), Some(Self::Remote { repository, git_ref, .. })) => {
                Self::remote(&format!("{repository}/{folder}"), git_ref)
            }
            (place, _) => place,
        }
    }
}

/// `replacements` is `[actions]` of `repro.toml`, whose longest name that fits wins.
pub fn served(action: &ActionRef, replacements: &[(String, String)]) -> Served {
    let whole = action.to_string().to_lowercase();
    let is_it = |name: &str| {
        whole.strip_prefix(&name.to_lowercase()).is_some_and(|rest| rest.is_empty() || rest.starts_with('@'))
    };
    let is_within = |name: &&str| is_it(name) || whole.starts_with(&format!("{}/", name.to_lowercase()));
    match (replacements.iter().filter(|(name, _)| is_it(name)).max_by_key(|(name, _)| name.len()), action) {
        (Some((_, word)), _) if word == "skip" => Served::Skipped(BY_REPRO_TOML.into()),
        (Some((_, folder)), _) => Served::Files(Place::Replaced(folder.clone())),
        (_, ActionRef::Local(path)) if let Some(folder) = path.strip_prefix("$/") => {
            Served::Files(Place::Beside(folder.into()))
        }
        (_, ActionRef::Local(path)) => Served::Files(Place::Workspace(path.replace('\\', "/"))),
        (_, ActionRef::Docker(image)) => Served::Image(image.clone()),
        _ if let Some((_, action)) = BUILT_IN.iter().find(|(name, _)| is_it(name)) => {
            Served::BuiltIn(*action)
        }
        // Our own drop-in for `actions/cache`, whoever owns the copy.
        (_, ActionRef::Remote { name, git_ref })
            if let Some((_, rest)) = name.split_once("/repro/actions/cache")
                && ["", "/restore", "/save"].contains(&rest) =>
        {
            served(&ActionRef::Remote { name: format!("actions/cache{rest}"), git_ref: git_ref.clone() }, &[])
        }
        (_, ActionRef::Remote { name, .. }) if let Some(why) = why_skipped(name) => not_run(why),
        _ if OF_DOCKER.iter().any(is_within) => Served::NeedsDocker,
        (_, ActionRef::Remote { name, git_ref }) => Served::Files(Place::remote(name, git_ref)),
    }
}

/// How a run whose record has format 1 served the action. It skipped some that are now built in.
pub fn served_in_format_1(action: &ActionRef, replacements: &[(String, String)]) -> Served {
    match (served(action, replacements), action) {
        (Served::BuiltIn(built_in), ActionRef::Remote { name, .. }) if built_in.acts_on_github() => {
            not_run(if repository_of(name).ends_with("/delete-artifact") { ON_GITHUB } else { REPORTS })
        }
        (served, _) => served,
    }
}

fn not_run(why: &str) -> Served {
    Served::Skipped(format!("not run locally: {why}"))
}

/// The message of a step that cannot do what its action would, with the way to go on without it.
pub fn unsupported(name: &str, why: &str) -> String {
    format!(
        "{name} is not supported here: {why}. To go on without it, put `\"{name}\" = \"skip\"` under [actions] in repro.toml"
    )
}
