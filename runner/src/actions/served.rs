//! How each `uses:` is served.

use repro_workflow::ActionRef;

use super::{Action, BUILT_IN};

pub const ONLY_PREPARES: &str = "it only prepares GitHub's machine";

/// Actions that are skipped, by why. A name also stands for the folders within it.
#[rustfmt::skip]
const SKIPPED: &[(&str, &[&str])] = &[
    ("it publishes", &[
        "pypa/gh-action-pypi-publish", "softprops/action-gh-release", "ncipollo/release-action", "actions/create-release",
        "actions/upload-release-asset", "svenstaro/upload-release-action", "marvinpinto/action-automatic-releases",
        "release-drafter/release-drafter", "googleapis/release-please-action", "scientific-python/upload-nightly-action",
        "JS-DevTools/npm-publish", "actions/attest", "actions/attest-build-provenance", "sigstore/gh-action-sigstore-python",
        "actions/configure-pages", "actions/upload-pages-artifact", "actions/deploy-pages", "peaceiris/actions-gh-pages",
        "JamesIves/github-pages-deploy-action", "crazy-max/ghaction-github-pages", "cloudflare/wrangler-action",
        "stefanzweifel/git-auto-commit-action", "EndBug/add-and-commit", "dmnemec/copy_file_to_another_repo_action",
        "ad-m/github-push-action",
    ]),
    ("it sends a report to a service", &[
        "codecov/codecov-action", "codecov/test-results-action", "coverallsapp/github-action", "codacy/codacy-coverage-reporter-action",
        "SonarSource/sonarqube-scan-action", "SonarSource/sonarcloud-github-action", "github/codeql-action", "ossf/scorecard-action",
        "EnricoMi/publish-unit-test-result-action", "dorny/test-reporter", "mikepenz/action-junit-report",
        "benchmark-action/github-action-benchmark", "CodSpeedHQ/action", "AndreMiras/coveralls-python-action",
    ]),
    ("it notifies people", &[
        "zcong1993/actions-ding", "slackapi/slack-github-action", "8398a7/action-slack", "rtCamp/action-slack-notify",
        "dawidd6/action-send-mail", "sarisia/actions-status-discord", "appleboy/telegram-action",
    ]),
    ("it only acts on GitHub", &[
        "styfle/cancel-workflow-action", "n1hility/cancel-previous-runs", "actions/labeler", "actions/stale", "actions/first-interaction",
        "actions/add-to-project", "actions/dependency-review-action", "actions/create-github-app-token", "dependabot/fetch-metadata",
        "dessant/lock-threads", "peter-evans/create-pull-request", "peter-evans/create-or-update-comment", "peter-evans/find-comment",
        "peter-evans/repository-dispatch", "marocchino/sticky-pull-request-comment", "thollander/actions-comment-pull-request",
        "scientific-python/circleci-artifacts-redirector-action", "scientific-python/issue-from-pytest-log-action",
        "xarray-contrib/issue-from-pytest-log", "geekyeggo/delete-artifact", "andymckay/labeler", "srvaroa/labeler",
        "readthedocs/actions", "scientific-python/attach-next-milestone-action",
    ]),
    (ONLY_PREPARES, &[
        "step-security/harden-runner", "jlumbroso/free-disk-space", "easimon/maximize-build-space", "pierotofy/set-swap-space",
        "mxschmitt/action-tmate",
    ]),
];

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
        (Some((_, word)), _) if word == "skip" => Served::Skipped("skipped by repro.toml".into()),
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
        _ if let Some((why, _)) = SKIPPED.iter().find(|(_, names)| names.iter().any(is_within)) => {
            Served::Skipped(format!("not run locally: {why}"))
        }
        _ if OF_DOCKER.iter().any(is_within) => Served::NeedsDocker,
        (_, ActionRef::Remote { name, git_ref }) => Served::Files(Place::remote(name, git_ref)),
    }
}
