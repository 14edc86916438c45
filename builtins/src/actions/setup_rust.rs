//! The actions that set up Rust. Like the real ones they call `rustup`, which the runner's layer has.

use jiff::{Span, Timestamp, tz::TimeZone};
use repro_core::{HOME, StepError, StepResult};

use crate::{Action, ActionContext, Post};

/// Rust 1.0 came out on this day since 1970, and a release has followed every six weeks.
const FIRST_RELEASE_DAY: i64 = 16569;

#[derive(PartialEq)]
pub enum SetupRust {
    Dtolnay,
    RustLang,
    ActionsRs,
}

impl Action for SetupRust {
    fn inputs(&self) -> &'static [&'static str] {
        match self {
            Self::Dtolnay => &["toolchain", "components", "target", "targets"],
            Self::ActionsRs => &["toolchain", "components", "target", "default", "override", "profile"],
            // The cache and the matcher change no result.
            Self::RustLang => &[
                "toolchain",
                "components",
                "target",
                "override",
                "rustflags",
                "rust-src-dir",
                "matcher",
                "cache",
                "cache-all-crates",
                "cache-bin",
                "cache-directories",
                "cache-key",
                "cache-on-failure",
                "cache-provider",
                "cache-save-if",
                "cache-shared-key",
                "cache-targets",
                "cache-workspace-crates",
                "cache-workspaces",
            ],
        }
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let cargo_home = format!("{HOME}/.cargo");
        let mut toolchain = step.input("toolchain").to_owned();
        let (variables, choice) = match self {
            Self::Dtolnay => {
                let dated = step
                    .settings
                    .as_of
                    .filter(|_| toolchain.starts_with("stable") || step.git_ref().starts_with("stable"));
                let dated = dated.and_then(|day| TimeZone::UTC.to_timestamp(day.into()).ok());
                let now = dated.unwrap_or(step.settings.started);
                toolchain = named_by_dtolnay(&toolchain, step.git_ref(), now)?;
                (
                    vec![
                        ("CARGO_HOME", &*cargo_home),
                        ("CARGO_INCREMENTAL", "0"),
                        ("CARGO_TERM_COLOR", "always"),
                    ],
                    "default",
                )
            }
            Self::RustLang => {
                let variables = vec![
                    ("CARGO_INCREMENTAL", "0"),
                    ("CARGO_PROFILE_DEV_DEBUG", "0"),
                    ("CARGO_TERM_COLOR", "always"),
                    ("RUST_BACKTRACE", "short"),
                    ("RUSTFLAGS", step.given("rustflags").unwrap_or("-D warnings")),
                ];
                (variables, if step.flag("override", true)? { "override" } else { "" })
            }
            Self::ActionsRs if step.flag("default", false)? => (Vec::new(), "default"),
            Self::ActionsRs => (Vec::new(), if step.flag("override", false)? { "override" } else { "" }),
        };
        for (name, value) in variables.into_iter().filter(|(_, value)| !value.is_empty()) {
            if step.job.variable(name).is_none() {
                step.set_env(name, value)?;
            }
        }
        let targets = step.input_or("targets", step.input("target"));
        let arguments =
            [&toolchain, step.input("components"), targets, choice, step.input_or("rust-src-dir", ".")];
        step.run(include_str!("files/set-up-rust.sh"), &arguments)?;
        Ok(None)
    }
}

/// Each branch of that action has its own name for a default. It also takes a toolchain's age.
fn named_by_dtolnay(given: &str, git_ref: &str, now: Timestamp) -> StepResult<String> {
    let is_branch = ["stable", "beta", "nightly"].contains(&git_ref) || git_ref.starts_with("1.");
    let wanted = match given {
        "" if is_branch => git_ref,
        "" if ["master", "v1"].contains(&git_ref) => {
            return Err(StepError::failed("the input `toolchain` is required"));
        }
        "" => "stable",
        given => given,
    };
    let minor_at = |time: Timestamp| (time.as_second() / 86400 - FIRST_RELEASE_DAY) / 42;
    let minor = match wanted.split_whitespace().collect::<Vec<_>>()[..] {
        ["stable", "minus", count, _] => count.parse::<i64>().ok().map(|count| minor_at(now) - count),
        ["stable", count, unit, "ago"] => format!("{count} {unit}")
            .parse::<Span>()
            .and_then(|age| now.to_zoned_datetime(TimeZone::UTC).checked_sub(age))
            .ok()
            .map(|then| minor_at(then.timestamp())),
        // YAML reads 1.70 as 1.7.
        _ => wanted.strip_prefix("1.").and_then(|minor| minor.parse::<u8>().ok()).map(i64::from).and_then(
            |minor| {
                [100, 10, 1].map(|factor| minor * factor).into_iter().find(|minor| *minor <= minor_at(now))
            },
        ),
    };
    Ok(minor.map_or(wanted.into(), |minor| format!("1.{minor}")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_toolchain_is_named_by_the_input_the_branch_or_its_age() {
        let name = |given, git_ref| {
            super::named_by_dtolnay(given, git_ref, "2025-03-01T00:00:00Z".parse().unwrap()).ok()
        };
        for (given, git_ref, expected) in [
            ("", "nightly", "nightly"),
            ("", "1.75.0", "1.75.0"),
            ("1.7", "master", "1.70"),
            ("stable minus 2 releases", "master", "1.83"),
            ("stable 1 year ago", "master", "1.76"),
        ] {
            assert_eq!(name(given, git_ref).unwrap(), expected);
        }
        assert_eq!(name("", "master"), None);
    }
}
