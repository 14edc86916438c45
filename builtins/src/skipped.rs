//! The actions that are skipped, and the uses of them that cannot be: those that run the user's commands, or
//! that give a verdict.

use std::path::{Path, PathBuf};

use fancy_regex::Regex;
use repro_core::SourceFile;
use repro_sandbox::Files;
use repro_workflow::expr::Context;
use repro_workflow::{ActionRef, Step, StepBody};

use self::Condition::{Before, File, Input};
use self::Consequence::{NeedsAny, NeedsEach, Unsupported};
use crate::find::Dialect;
use crate::{Release, repository_of, unsupported};

pub const ONLY_PREPARES: &str = "it only prepares GitHub's machine";
pub const REPORTS: &str = "it sends a report to a service";
pub const ON_GITHUB: &str = "it only acts on GitHub";

/// The skipped actions, grouped by the reason for skipping them.
#[rustfmt::skip]
const SKIPPED: &[(&str, &[&str])] = &[
    ("it publishes", &[
        "pypa/gh-action-pypi-publish", "softprops/action-gh-release", "ncipollo/release-action", "actions/create-release",
        "actions/upload-release-asset", "svenstaro/upload-release-action", "marvinpinto/action-automatic-releases",
        "release-drafter/release-drafter", "release-drafter/release-drafter/autolabeler", "release-drafter/release-drafter/drafter",
        "googleapis/release-please-action", "scientific-python/upload-nightly-action",
        "JS-DevTools/npm-publish", "actions/attest", "actions/attest-build-provenance", "sigstore/gh-action-sigstore-python",
        "actions/configure-pages", "actions/upload-pages-artifact", "actions/deploy-pages", "peaceiris/actions-gh-pages",
        "JamesIves/github-pages-deploy-action", "crazy-max/ghaction-github-pages", "cloudflare/wrangler-action",
        "stefanzweifel/git-auto-commit-action", "EndBug/add-and-commit", "dmnemec/copy_file_to_another_repo_action",
        "ad-m/github-push-action",
    ]),
    (REPORTS, &[
        "codecov/codecov-action", "codecov/test-results-action", "coverallsapp/github-action", "codacy/codacy-coverage-reporter-action",
        "SonarSource/sonarqube-scan-action", "SonarSource/sonarcloud-github-action", "github/codeql-action/init",
        "github/codeql-action/analyze", "github/codeql-action/autobuild", "github/codeql-action/upload-sarif", "ossf/scorecard-action",
        "benchmark-action/github-action-benchmark", "CodSpeedHQ/action", "AndreMiras/coveralls-python-action",
    ]),
    ("it notifies people", &[
        "zcong1993/actions-ding", "slackapi/slack-github-action", "8398a7/action-slack", "rtCamp/action-slack-notify",
        "dawidd6/action-send-mail", "sarisia/actions-status-discord", "appleboy/telegram-action",
    ]),
    (ON_GITHUB, &[
        "styfle/cancel-workflow-action", "n1hility/cancel-previous-runs", "actions/labeler", "actions/stale", "actions/first-interaction",
        "actions/add-to-project", "actions/dependency-review-action", "actions/create-github-app-token", "dependabot/fetch-metadata",
        "dessant/lock-threads", "peter-evans/create-pull-request", "peter-evans/create-or-update-comment", "peter-evans/find-comment",
        "peter-evans/repository-dispatch", "marocchino/sticky-pull-request-comment", "thollander/actions-comment-pull-request",
        "scientific-python/circleci-artifacts-redirector-action", "scientific-python/issue-from-pytest-log-action",
        "xarray-contrib/issue-from-pytest-log", "andymckay/labeler", "srvaroa/labeler",
        "readthedocs/actions/preview", "scientific-python/attach-next-milestone-action",
    ]),
    (ONLY_PREPARES, &[
        "step-security/harden-runner", "jlumbroso/free-disk-space", "easimon/maximize-build-space", "pierotofy/set-swap-space",
        "mxschmitt/action-tmate", "mxschmitt/action-tmate/detached",
    ]),
];

/// A condition on a step that uses a skipped action.
enum Condition {
    /// The input matches this regular expression, ignoring case. An input that is not given counts as empty.
    Input(&'static str, &'static str),
    /// This file of the workspace matches the regular expression.
    File(&'static str, &'static str),
    /// The step uses an older release than this.
    Before(Release),
}

enum Consequence {
    /// The step fails as unsupported, for this reason.
    Unsupported(&'static str),
    /// As on GitHub, the step fails unless each pattern in the input matches a path. The second field is the input's
    /// default.
    NeedsEach(&'static str, &'static str),
    /// The step fails unless some pattern matches a path: one from these inputs, or the second field, which covers the
    /// action's own search.
    NeedsAny(&'static [&'static str], &'static str),
}

const SET: &str = r"\S";
const TRUE: &str = "^true$";
const FALSE: &str = "^false$";
const NOT_TRUE: &str = "^(?!true$)";
const WAITS_FOR_GATE: &str = r#"(?m)^[^#\n]*sonar\.qualitygate\.wait\s*[=:]\s*["']?true"#;

const COMMANDS: Consequence = Unsupported("it runs commands of yours");
const BUILDS: Consequence = Unsupported("it builds the project");
const GATE: Consequence = Unsupported("it waits for the verdict of a quality gate");
const LOCAL_COMMIT: Consequence = Unsupported("it makes a commit for later steps");
const NO_SUDO: Consequence = Unsupported("it takes `sudo` away from later steps");
const CODECOV_FAILS: &[Condition] = &[
    Input("fail_ci_if_error", TRUE),
    Input("handle_no_reports_found", NOT_TRUE),
    Input("run_command", "^(upload-coverage)?$"),
];

/// The uses that cannot simply be skipped. Each row has an action, conditions, and what follows if all of them hold.
#[rustfmt::skip]
const EXCEPTIONS: &[(&str, &[Condition], Consequence)] = &[
    ("actions/configure-pages", &[Input("static_site_generator", SET)], Unsupported("it rewrites the configuration of your build")),
    ("actions/dependency-review-action", &[Input("warn-only", NOT_TRUE)], Unsupported("it gives GitHub's verdict on your dependencies")),
    ("actions/upload-pages-artifact", &[], NeedsEach("path", "_site")),
    ("benchmark-action/github-action-benchmark", &[Input("fail-on-alert", TRUE)], Unsupported("`fail-on-alert` compares with results from other machines")),
    ("cloudflare/wrangler-action", &[Input("precommands", SET)], COMMANDS),
    ("cloudflare/wrangler-action", &[Input("postcommands", SET)], COMMANDS),
    ("cloudflare/wrangler-action", &[Input("command", r"(?m)--dry-run|^(?!.*(deploy|publish|upload))\s*\S")], COMMANDS),
    ("codecov/codecov-action", CODECOV_FAILS, NeedsAny(&["file", "files"], "**/{*cov*,*clover*,cobertura*,jacoco*,*.gcno,*.info,*.lst,nosetests.xml,report.xml}")),
    ("codecov/test-results-action", CODECOV_FAILS, NeedsAny(&["file", "files"], "**/*.xml")),
    ("CodSpeedHQ/action", &[], Unsupported("it runs your benchmarks")),
    ("EndBug/add-and-commit", &[Input("pathspec_error_handling", "^exit")], Unsupported("it fails if a path matches nothing")),
    ("EndBug/add-and-commit", &[Input("push", FALSE)], LOCAL_COMMIT),
    ("github/codeql-action/autobuild", &[], BUILDS),
    ("github/codeql-action/init", &[Input("build-mode", "^autobuild$")], BUILDS),
    ("JS-DevTools/npm-publish", &[Input("dry-run", TRUE)], Unsupported("with `dry-run`, it is a check of your package")),
    ("JS-DevTools/npm-publish", &[Input("ignore-scripts", FALSE)], COMMANDS),
    ("JS-DevTools/npm-publish", &[Before(Release(2, 0))], COMMANDS),
    ("ncipollo/release-action", &[Input("artifacterrorsfailbuild", TRUE)], NeedsEach("artifacts", "")),
    ("softprops/action-gh-release", &[Input("fail_on_unmatched_files", TRUE)], NeedsEach("files", "")),
    ("SonarSource/sonarcloud-github-action", &[Input("args", WAITS_FOR_GATE)], GATE),
    ("SonarSource/sonarcloud-github-action", &[File("sonar-project.properties", WAITS_FOR_GATE)], GATE),
    ("SonarSource/sonarqube-scan-action", &[Input("args", WAITS_FOR_GATE)], GATE),
    ("SonarSource/sonarqube-scan-action", &[File("sonar-project.properties", WAITS_FOR_GATE)], GATE),
    ("stefanzweifel/git-auto-commit-action", &[Input("*_hook", SET)], COMMANDS),
    ("stefanzweifel/git-auto-commit-action", &[Input("skip_push", TRUE)], LOCAL_COMMIT),
    ("step-security/harden-runner", &[Input("allowed-endpoints", SET), Input("egress-policy", "^(?!audit$)")], Unsupported("it blocks requests of later steps")),
    ("step-security/harden-runner", &[Input("disable-sudo", TRUE)], NO_SUDO),
    ("step-security/harden-runner", &[Input("disable-sudo-and-containers", TRUE)], NO_SUDO),
];

/// The inputs by which some of these actions name the folder that they work in.
const FOLDER_INPUTS: [&str; 3] = ["projectbasedir", "working-directory", "working_directory"];

/// Returns the reason why this action is skipped, if it is. Listing one action covers its whole repository.
pub fn why_skipped(name: &str) -> Option<&'static str> {
    let repository = repository_of(name);
    let is_listed =
        |names: &[&str]| names.iter().any(|known| repository_of(known).eq_ignore_ascii_case(&repository));
    SKIPPED.iter().find(|(_, names)| is_listed(names)).map(|(why, _)| *why)
}

/// Whether an output of a skipped action may stay empty in a script or an input, as a secret that is not given does.
pub fn is_address_or_token(output: &str) -> bool {
    let output = output.to_lowercase();
    output.ends_with("url") || ["token", "origin", "host", "base_path"].contains(&output.as_str())
}

/// A step whose action is one of those that are skipped.
pub struct SkippedUse<'s> {
    /// `owner/repository[/folder]`.
    pub name: &'s str,
    pub release: Option<Release>,
    pub inputs: Vec<(String, String)>,
    /// The sandbox's files and the workspace, once the job runs.
    pub workspace: Option<(&'s Files, &'s Path)>,
}

impl<'s> SkippedUse<'s> {
    pub fn new(step: &'s Step, file: &SourceFile, context: &Context) -> Option<Self> {
        let StepBody::Uses { action, with } = &step.body else { return None };
        let ActionRef::Remote { name, .. } = &action.value else { return None };
        let mut inputs = Vec::new();
        if let Some(with) = with {
            // An input that needs the output of another skipped step may have no value. The others still count.
            let one_by_one = with.keys().into_iter().flatten().filter_map(|key| {
                let value = with.get(&key.value)?.text(context).ok()?;
                Some((key.value, value))
            });
            inputs = with.pairs(context).unwrap_or_else(|_| one_by_one.collect());
        }
        Some(Self { name, release: Release::of(step, file), inputs, workspace: None })
    }

    /// Returns an error message if the step must fail instead of being skipped.
    pub fn objection(&self) -> Option<String> {
        let is_this_action = |known: &str| known.eq_ignore_ascii_case(self.name.trim_end_matches('/'));
        if !SKIPPED.iter().any(|(_, names)| names.iter().any(|known| is_this_action(known))) {
            return Some(unsupported(self.name, "repro does not know whether it decides the result"));
        }
        let mut applicable = EXCEPTIONS.iter().filter(|(name, conditions, _)| {
            is_this_action(name) && conditions.iter().all(|it| self.holds(it))
        });
        applicable.find_map(|(_, _, consequence)| match consequence {
            Unsupported(why) => Some(unsupported(self.name, why)),
            NeedsEach(input, default) => {
                let given = self.input(input);
                let missing = patterns(if given.is_empty() { default } else { &given })
                    .find(|it| self.matches_nothing(it))?;
                Some(format!("nothing matches `{missing}`, so {} fails as it does on GitHub", self.name))
            }
            NeedsAny(inputs, search) => {
                let given: Vec<String> = inputs.iter().map(|input| self.input(input)).collect();
                let is_missing = given
                    .iter()
                    .flat_map(|it| patterns(it))
                    .chain([*search])
                    .all(|it| self.matches_nothing(it));
                is_missing.then(|| {
                    format!("there is no report to send, so {} fails as it does on GitHub", self.name)
                })
            }
        })
    }

    /// Returns an input's value. A name that starts with `*` joins the values of all inputs with that ending.
    fn input(&self, wanted: &str) -> String {
        let is_wanted =
            |name: &str| wanted.strip_prefix('*').map_or(name == wanted, |end| name.ends_with(end));
        self.inputs
            .iter()
            .filter(|(name, _)| is_wanted(&name.to_lowercase()))
            .map(|(_, value)| value.trim())
            .collect()
    }

    fn folder(&self, workspace: &Path) -> PathBuf {
        workspace.join(FOLDER_INPUTS.map(|name| self.input(name)).concat())
    }

    fn holds(&self, condition: &Condition) -> bool {
        // If the search hits its backtracking limit, the text may still match, so it counts as a match.
        let matches = |expression: &str, text: &str| {
            Regex::new(&format!("(?i){expression}")).and_then(|regex| regex.is_match(text)).unwrap_or(true)
        };
        match condition {
            Input(name, expression) => matches(expression, &self.input(name)),
            File(name, expression) => self.workspace.is_some_and(|(files, workspace)| {
                let content = files.read(&self.folder(workspace).join(name), 1 << 20).unwrap_or_default();
                matches(expression, &String::from_utf8_lossy(&content))
            }),
            Before(release) => self.release.is_some_and(|own| own < *release),
        }
    }

    fn matches_nothing(&self, pattern: &str) -> bool {
        self.workspace.is_some_and(|(files, workspace)| {
            Dialect::FAST_GLOB
                .find(files, &self.folder(workspace), pattern)
                .is_ok_and(|found| found.is_empty())
        })
    }
}

/// Splits an input into patterns at line ends, and also at commas in lines without braces.
fn patterns(text: &str) -> impl Iterator<Item = &str> {
    let all = text.lines().flat_map(|line| line.split(if line.contains('{') { '\n' } else { ',' }));
    all.map(str::trim).filter(|pattern| !pattern.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_exception_is_of_a_listed_action_and_has_valid_expressions() {
        for (name, conditions, _) in EXCEPTIONS {
            assert!(SKIPPED.iter().any(|(_, names)| names.contains(name)), "{name}");
            for condition in *conditions {
                if let Input(_, expression) | File(_, expression) = condition {
                    Regex::new(expression).unwrap();
                }
            }
        }
    }

    #[test]
    fn a_use_that_decides_the_result_is_told_from_its_neighbours() {
        let folder = tempfile::tempdir().unwrap();
        let files = Files::under(folder.path()).unwrap();
        files.write("/dist/a.whl".as_ref(), b"").unwrap();
        files
            .write("/app/sonar-project.properties".as_ref(), b"a=b\r\nsonar.qualitygate.wait = true\r\n")
            .unwrap();
        for (name, inputs, objects) in [
            ("codspeedhq/action", &[][..], true),
            ("github/codeql-action/init", &[("build-mode", "none")], false),
            ("github/codeql-action/init", &[("Build-Mode", "autobuild")], true),
            ("slackapi/slack-github-action/cli", &[], true),
            ("actions/dependency-review-action", &[], true),
            ("actions/dependency-review-action", &[("warn-only", "true")], false),
            ("cloudflare/wrangler-action", &[("command", "pages deploy out")], false),
            ("cloudflare/wrangler-action", &[("command", "deploy --dry-run")], true),
            ("stefanzweifel/git-auto-commit-action", &[("before_commit_hook", "make test")], true),
            ("step-security/harden-runner", &[("allowed-endpoints", "a:443")], true),
            (
                "step-security/harden-runner",
                &[("allowed-endpoints", "a:443"), ("egress-policy", "audit")],
                false,
            ),
            ("SonarSource/sonarqube-scan-action", &[], false),
            ("SonarSource/sonarqube-scan-action", &[("projectBaseDir", "app")], true),
            ("softprops/action-gh-release", &[("files", "dist/*.whl\nno")], false),
            (
                "softprops/action-gh-release",
                &[("files", "dist/*.{whl,gz}"), ("fail_on_unmatched_files", "true")],
                false,
            ),
            (
                "softprops/action-gh-release",
                &[("files", "dist/*.whl, no"), ("fail_on_unmatched_files", "true")],
                true,
            ),
            ("actions/upload-pages-artifact", &[], true),
            ("actions/upload-pages-artifact", &[("path", "./dist/")], false),
            ("actions/upload-pages-artifact", &[("path", ".")], false),
            ("codecov/codecov-action", &[], false),
            ("codecov/codecov-action", &[("fail_ci_if_error", "true")], true),
            ("codecov/codecov-action", &[("fail_ci_if_error", "true"), ("files", "no,dist/a.whl")], false),
        ] {
            let inputs: Vec<_> =
                inputs.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
            let found = SkippedUse { name, release: None, inputs, workspace: Some((&files, "/".as_ref())) };
            assert!(why_skipped(name).is_some(), "{name}");
            assert_eq!(found.objection().is_some(), objects, "{name} {:?}", found.inputs);
        }
    }
}
