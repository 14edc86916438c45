//! `actions/setup-go`.

use jiff::civil::{Date, date};
use repro_core::{HOME, StepError, StepResult};
use repro_envs::{CondaSpec, conda_script};
use repro_workflow::Arch;

use super::cache::{self, ToolCache};
use super::version;
use crate::{Action, ActionContext, Post};

/// The minor version of the release before the newest.
const OLD_STABLE: i16 = 25;

pub struct SetupGo;

impl Action for SetupGo {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "go-version",
            "go-version-file",
            "architecture",
            "cache",
            "cache-dependency-path",
            "check-latest",
            "token",
        ]
    }

    fn unsupported_inputs(&self) -> &'static [&'static str] {
        &["go-download-base-url"]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        step.refuse_unless("architecture", &[Arch::HOST.name(), "amd64"])?;
        // From v6 on, Go may not fetch another toolchain, and so the action reads `toolchain` itself.
        let is_local = !step.is_before((6, 0));
        let reads_toolchain =
            is_local && step.job.variable("GOTOOLCHAIN").is_none_or(|given| given != "local");
        let wanted = match (step.input("go-version"), step.input("go-version-file")) {
            ("", "") => String::new(),
            ("", file) => in_file(file, &step.read(file)?, reads_toolchain),
            (given, _) => given.into(),
        };
        if is_local {
            step.set_env("GOTOOLCHAIN", "local")?;
        }
        if wanted.contains("rc") || wanted.contains("beta") {
            return Err(
                step.unsupported(&format!("`{wanted}` is no release of Go, and only releases are on offer"))
            );
        }
        let mut version = String::new();
        if wanted.is_empty() {
            step.run(
                r#"read -r _ _ name _ < <(go version); echo "go-version=${name#go}" >> "$GITHUB_OUTPUT""#,
                &[],
            )?;
        } else {
            version = install(step, &wanted)?;
        }
        let workspace = step.job.variable("GOPATH").unwrap_or(format!("{HOME}/go"));
        step.run(r#"mkdir -p "$1/bin""#, &[&workspace])?;
        step.add_path(&format!("{workspace}/bin"))?;
        if !step.flag("cache", !step.is_before((4, 0)))? {
            return Ok(None);
        }
        let hash = match cache::dependency_hash(step, &["go.sum", "go.mod"]) {
            Ok(hash) => hash,
            Err(StepError::Failed(cause)) => return step.warn(&cause).map(|()| None),
            Err(other) => return Err(other),
        };
        let modules = step.job.variable("GOMODCACHE").unwrap_or(format!("{workspace}/pkg/mod"));
        let paths = format!("{modules}\n{}", cache::folder(step, "GOCACHE", "go-build"));
        let prefix = cache::key_for(step, "setup-go").value("Go", &version).text("-");
        ToolCache { prefix, falls_back: false, hash, paths }.restore(step).map(Some)
    }
}

fn install(step: &mut ActionContext, wanted: &str) -> StepResult<String> {
    let old_stable = format!("1.{}", step.settings.as_of.map_or(OLD_STABLE, old_stable_on));
    let range = match wanted {
        "stable" => "latest",
        "oldstable" => &old_stable,
        other => other,
    };
    let folder = format!("/opt/hostedtoolcache/go/{{version}}/{}", Arch::HOST.name().to_lowercase());
    // conda's other Go brings a C compiler of its own. This one is set to use the system's.
    let spec = CondaSpec::requested(&folder, [version::spec("go-nocgo", range)]);
    let (prefix, version) =
        version::install(step, "go", CondaSpec { finish: Some(conda_script("plain_go")), ..spec })?;
    step.add_path(&format!("{}/bin", prefix.path))?;
    step.set_output("go-version", &version)?;
    Ok(version)
}

/// Go has a release in the middle of each February and August. That of February 2024 was 1.22.
fn old_stable_on(day: Date) -> i16 {
    let this_year = [2, 8].map(|month| i16::from(day >= date(day.year(), month, 15)));
    (20 + 2 * (day.year() - 2024) + this_year[0] + this_year[1]).min(OLD_STABLE)
}

fn in_file(file: &str, text: &str, reads_toolchain: bool) -> String {
    let after =
        |start| version::lines(text).find_map(|line| line.strip_prefix(start)?.split_whitespace().next());
    let found = match file.rsplit('/').next() {
        Some("go.mod" | "go.work") => after("toolchain go").filter(|_| reads_toolchain).or(after("go ")),
        Some(".tool-versions") => version::in_tool_versions(text, "golang").first().copied(),
        _ => version::lines(text).next(),
    };
    found.unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oldstable_follows_the_day() {
        let days = [date(2024, 1, 23), date(2024, 3, 1), date(2025, 9, 1), date(2030, 1, 1)];
        assert_eq!(days.map(old_stable_on), [20, 21, 24, OLD_STABLE]);
    }

    #[test]
    fn each_kind_of_file_gives_its_version() {
        let module = "module a\r\n\r\ngo 1.22.1 // least\r\ntoolchain go1.23.4\r\n";
        assert_eq!([true, false].map(|reads| in_file("sub/go.mod", module, reads)), ["1.23.4", "1.22.1"]);
        assert_eq!(in_file(".tool-versions", "nodejs 22\ngolang 1.21.5\n", true), "1.21.5");
        assert_eq!(in_file(".go-version", "1.24\n", true), "1.24");
    }
}
