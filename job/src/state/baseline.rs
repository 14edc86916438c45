//! The variables that every step starts from. Nothing of the host's environment is here.

use repro_core::{CONTAINER_HOME, HOME, RUNTIME_FOLDER};
use repro_envs::{CA_BUNDLE, RuntimeOverlay, TRUST_VARIABLES};
use repro_model::{Image, ImageConfig};
use repro_plan::JobSpec;

use super::Variables;

/// Even a Docker action has these.
pub const OF_CI: [(&str, &str); 2] = [("CI", "true"), ("GITHUB_ACTIONS", "true")];

/// An AppImage cannot mount itself, since the sandbox has no FUSE.
const OF_SANDBOX: [(&str, &str); 1] = [("APPIMAGE_EXTRACT_AND_RUN", "1")];

/// GitHub's machines have these, and the containers on them do not.
const OF_MACHINE: [(&str, &str); 2] =
    [("DEBIAN_FRONTEND", "noninteractive"), ("AGENT_TOOLSDIRECTORY", "/opt/hostedtoolcache")];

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

/// `image` is the one that the job starts from, unless that is a base.
pub fn of(spec: &JobSpec, image: Option<&Image>) -> Variables {
    let mut all = owned([("PATH", ImageConfig::PATH)].into_iter().chain(OF_SANDBOX));
    if spec.is_format_1() {
        all.extend(owned(OF_MACHINE.into_iter().chain([("TZ", "UTC")])));
    } else if spec.container.is_none() {
        let release = spec.base().as_ubuntu().to_string().replace(':', "");
        let release = release.trim_end_matches(".04");
        let configuration = format!("{HOME}/.config");
        let more = [
            ("ACCEPT_EULA", "Y"),
            ("ImageOS", release),
            ("XDG_CONFIG_HOME", &configuration),
            ("XDG_RUNTIME_DIR", RUNTIME_FOLDER),
        ];
        all.extend(owned(OF_MACHINE.into_iter().chain(more)));
    } else if image.is_none() {
        // A base stands in for the container's image, whose own variables are unknown.
        all.extend(owned(OF_MACHINE));
    }
    match image {
        Some(image) => all.extend(image.config.variables().chain(RuntimeOverlay::variables())),
        None => all.extend(owned(OF_BASE.into_iter().chain(TRUST_VARIABLES.map(|name| (name, CA_BUNDLE))))),
    }
    if spec.is_format_1() {
        all.shift_remove("MAMBA_SSL_VERIFY");
    }
    all.extend(owned(OF_CI));
    match &spec.container {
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
