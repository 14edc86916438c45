//! The variables that every step starts from. Nothing of the host's environment is here.

use repro_envs::{CA_BUNDLE, Environment, Fittings, TRUST_VARIABLES};
use repro_model::ImageConfig;

use super::Request;
use super::state::Variables;
use crate::github::{CONTAINER_HOME, HOME};

/// Even a Docker action has these.
pub const OF_CI: [(&str, &str); 2] = [("CI", "true"), ("GITHUB_ACTIONS", "true")];

const OF_ALL: [(&str, &str); 4] = [
    ("TZ", "UTC"),
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("AGENT_TOOLSDIRECTORY", "/opt/hostedtoolcache"),
    // There is no FUSE.
    ("APPIMAGE_EXTRACT_AND_RUN", "1"),
];

const OF_BASE: [(&str, &str); 3] = [
    ("SHELL", "/bin/bash"),
    ("LANG", "C.UTF-8"),
    // A git from conda would look in its own prefix.
    ("GIT_CONFIG_SYSTEM", "/etc/gitconfig"),
];

const OF_RUNNER: [(&str, &str); 3] = [("HOME", HOME), ("USER", "runner"), ("LOGNAME", "runner")];

pub fn owned<'t>(pairs: impl IntoIterator<Item = (&'t str, &'t str)>) -> Variables {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

pub fn of(request: &Request, environment: &Environment) -> Variables {
    let mut all = owned([("PATH", ImageConfig::PATH)].into_iter().chain(OF_ALL));
    match &environment.image {
        Some((image, _)) => all.extend(image.config.variables().chain(Fittings::variables())),
        None => all.extend(owned(OF_BASE.into_iter().chain(TRUST_VARIABLES.map(|name| (name, CA_BUNDLE))))),
    }
    all.extend(owned(OF_CI));
    match &request.container {
        Some(container) => {
            all.extend(owned([("HOME", CONTAINER_HOME)]).into_iter().chain(container.env.clone()))
        }
        None => {
            all["PATH"].insert_str(0, &format!("{HOME}/.local/bin:"));
            all.extend(owned(OF_RUNNER));
        }
    }
    all
}
