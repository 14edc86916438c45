//! `actions/setup-node`. yarn comes along, as it is on GitHub's runners.

use std::path::Path;

use jiff::civil::{Date, date};
use repro_core::{StepError, StepResult, TEMP};
use repro_envs::{CondaSpec, RunnerImage};
use repro_workflow::Arch;
use serde_json::Value;

use super::cache::{self, ToolCache};
use super::version;
use crate::{Action, ActionContext, Post};

/// The long-term releases, the newest first.
const LTS: [(&str, &str); 8] = [
    ("lithium", "26"),
    ("krypton", "24"),
    ("jod", "22"),
    ("iron", "20"),
    ("hydrogen", "18"),
    ("gallium", "16"),
    ("fermium", "14"),
    ("erbium", "12"),
];

/// How many files `volta.extends` may lead through. The limit ends a cycle.
const MAX_EXTENDS: usize = 16;

pub struct SetupNode;

impl Action for SetupNode {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "node-version",
            "node-version-file",
            "architecture",
            "check-latest",
            "token",
            "registry-url",
            "scope",
            "cache",
            "cache-dependency-path",
            "package-manager-cache",
        ]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        step.refuse_unless("architecture", &[Arch::HOST.name()])?;
        let wanted = requested_version(step)?;
        if ["nightly", "canary", "rc"].iter().any(|kind| wanted.contains(kind)) {
            step.refuse(&format!("`{wanted}` is no release of Node.js, and only releases are on offer"))?;
        }
        // Records of format 1 are from before Node.js 26 had long-term support.
        let known =
            if step.settings.is_format_1 { &LTS[1..] } else { step.settings.as_of.map_or(&LTS[..], lts_on) };
        let range = without_alias(&wanted, known)?;
        let mut spec = CondaSpec::node(step.settings.runner.map_or(22, RunnerImage::node_version));
        spec.follows_releases = true;
        if !range.is_empty() {
            spec.packages[0] = version::spec("nodejs", range);
        }
        let (prefix, version) = version::install(step, "node", spec)?;
        step.add_path(&format!("{}/bin", prefix.path))?;
        step.set_output("node-version", &format!("v{version}"))?;
        step.set_output("cache-hit", "false")?;
        if !step.input("registry-url").is_empty() && !step.settings.is_format_1 {
            use_registry(step)?;
        }
        let Some(query) = tool_cache(step)?.map(ToolCache::into_query) else { return Ok(None) };
        let found = step.job.restore_cache(&query, false)?;
        let is_hit = found == Some(query.key.whole());
        step.set_output("cache-hit", &is_hit.to_string())?;
        if !step.settings.is_format_1 {
            step.set_output("cache-primary-key", &query.key.whole())?;
            step.set_output("cache-matched-key", &found.unwrap_or_default())?;
        }
        Ok(Some(cache::save_at_end(query, is_hit)))
    }
}

/// Returns the version, range or alias that the step asks for. An empty one stands for the runner's own Node.js.
fn requested_version(step: &mut ActionContext) -> StepResult<String> {
    let wanted = match (step.input("node-version"), step.input("node-version-file")) {
        ("", "") => None,
        ("", file) if step.settings.is_format_1 => Some(in_file_of_format_1(file, &step.read(file)?)),
        ("", file) => {
            let found = in_file(file, &|path| step.read(path), MAX_EXTENDS)?;
            if found.is_none() {
                step.warn(&format!("{file} names no version of Node.js, so the one on PATH is used"))?;
            }
            found.map(|range| range.to_lowercase())
        }
        (given, _) => Some(given.to_lowercase()),
    };
    // A step with no version must not hide the Node.js that an earlier step has set up.
    let path = step.job.variable("PATH").filter(|_| !step.settings.is_format_1).unwrap_or_default();
    let earlier = path
        .split(':')
        .find_map(|folder| folder.strip_prefix("/opt/hostedtoolcache/node/")?.split('/').next());
    Ok(wanted.or(earlier.map(String::from)).unwrap_or_default())
}

/// Returns the version that a file asks for. As in the real action, the content decides the format, and not the name.
fn in_file(
    file: &str,
    read: &dyn Fn(&str) -> StepResult<String>,
    extends_left: usize,
) -> StepResult<Option<String>> {
    let text = read(file)?;
    if let Ok(manifest @ Value::Object(_)) = serde_json::from_str(&text) {
        let runtime = one_or_many(&manifest["devEngines"]["runtime"])
            .iter()
            .filter(|runtime| runtime["name"].as_str().is_some_and(|name| name.eq_ignore_ascii_case("node")))
            .find_map(|runtime| runtime["version"].as_str());
        let own = manifest["volta"]["node"].as_str().or(runtime).or(manifest["engines"]["node"].as_str());
        return match (own, manifest["volta"]["extends"].as_str()) {
            (None, Some(_)) if extends_left == 0 => {
                Err(StepError::failed(format!("`volta.extends` in {file} forms a cycle")))
            }
            (None, Some(other)) => {
                in_file(&Path::new(file).with_file_name(other).to_string_lossy(), read, extends_left - 1)
            }
            (own, _) => Ok(own.map(String::from)),
        };
    }
    if let Ok(document) = version::parse_toml(file, &text)
        && !document["tools"]["node"].is_null()
    {
        return Ok(version::in_mise(&document, "node").map(String::from));
    }
    let listed =
        ["nodejs", "node"].iter().find_map(|tool| version::in_tool_versions(&text, tool).first().copied());
    // A range may have spaces too, but it does not start with a name.
    let is_other_tool = |line: &str| {
        line.split_once([' ', '\t'])
            .is_some_and(|(name, _)| name.trim_start_matches('v').starts_with(char::is_alphabetic))
    };
    match listed.or(version::lines(&text).next()) {
        Some(line) if line.starts_with(['[', '{']) || is_other_tool(line) => {
            Err(StepError::failed(format!("{file} names no version of Node.js")))
        }
        line => Ok(line.map(String::from)),
    }
}

fn in_file_of_format_1(file: &str, text: &str) -> String {
    if !file.ends_with(".json") {
        return version::in_plain_file(text, "nodejs");
    }
    let manifest: Value = serde_json::from_str(text).unwrap_or_default();
    manifest["volta"]["node"].as_str().or(manifest["engines"]["node"].as_str()).unwrap_or_default().into()
}

/// Returns the entries of a field of `devEngines`, which holds one object or a list of them.
fn one_or_many(field: &Value) -> &[Value] {
    field.as_array().map_or(std::slice::from_ref(field), Vec::as_slice)
}

/// Replaces an alias such as `lts/*`, `lts/-1`, `lts/iron` or `current` with a range.
fn without_alias<'w>(wanted: &'w str, lts: &[(&str, &'w str)]) -> StepResult<&'w str> {
    let release = match wanted.strip_prefix("lts/") {
        None if ["node", "current"].contains(&wanted) => return Ok("latest"),
        None => return Ok(wanted),
        Some("*") => lts.first(),
        Some(name) => match name.strip_prefix('-') {
            Some(back) => back.parse().ok().and_then(|back: usize| lts.get(back)),
            None => lts.iter().find(|(known, _)| *known == name),
        },
    };
    let unknown = || StepError::failed(format!("`{wanted}` is no known long-term release: give its number"));
    release.map(|(_, major)| *major).ok_or_else(unknown)
}

/// Lists the releases that had long-term support by that day. Each got it at the end of an October, a year after the
/// one before.
fn lts_on(day: Date) -> &'static [(&'static str, &'static str)] {
    let later = (2020..=2026).filter(|year| day < date(*year, 10, 28)).count();
    &LTS[later..]
}

/// Whether the step caches npm's downloads unasked, because `package.json` names npm as its package manager.
fn caches_npm_unasked(step: &ActionContext) -> StepResult<bool> {
    if step.settings.is_format_1 || step.is_before((5, 0)) || !step.flag("package-manager-cache", true)? {
        return Ok(false);
    }
    let text = step.read_if_there("package.json")?.unwrap_or_default();
    let manifest: Value = serde_json::from_str(&text).unwrap_or_default();
    let for_development =
        one_or_many(&manifest["devEngines"]["packageManager"]).iter().map(|one| &one["name"]);
    let mut managers = for_development.chain([&manifest["packageManager"]]).filter_map(Value::as_str);
    Ok(managers.any(|manager| manager.trim_start_matches('^').split('@').next() == Some("npm")))
}

/// Points npm at `registry-url`. Otherwise it would install a public package that has the name of a private one.
fn use_registry(step: &mut ActionContext) -> StepResult {
    let url = format!("{}/", step.input("registry-url").trim_end_matches('/'));
    let owner = step.job.github("repository_owner");
    let scope = step.input_or("scope", if url.contains("//npm.pkg.github.") { &owner } else { "" });
    let key = match scope.trim_start_matches('@') {
        "" => "registry".to_owned(),
        scope => format!("@{}:registry", scope.to_lowercase()),
    };
    let path = format!("{TEMP}/.npmrc");
    let earlier = step.read_if_there(&path)?.unwrap_or_default();
    let address = url.split_once(':').map_or(url.as_str(), |(_, rest)| rest);
    // Of two lines with one key, npm takes the later.
    let settings = format!("{earlier}{address}:_authToken=${{NODE_AUTH_TOKEN}}\n{key}={url}\n");
    step.files().write(path.as_ref(), settings.as_bytes())?;
    step.set_env("NPM_CONFIG_USERCONFIG", &path)?;
    // yarn refuses settings that name a variable which is not set. From v7 on, the real action leaves it unset.
    if step.is_before((7, 0)) && step.job.variable("NODE_AUTH_TOKEN").is_none() {
        step.set_env("NODE_AUTH_TOKEN", "")?;
    }
    Ok(())
}

fn tool_cache(step: &ActionContext) -> StepResult<Option<ToolCache>> {
    let manager = match step.input("cache") {
        "" if caches_npm_unasked(step)? => "npm",
        given => given,
    };
    let (paths, files): (String, &[&str]) = match manager {
        "" => return Ok(None),
        "npm" => {
            let given =
                ["npm_config_cache", "NPM_CONFIG_CACHE"].into_iter().find_map(|name| step.job.variable(name));
            (given.unwrap_or("~/.npm".into()), &["package-lock.json", "npm-shrinkwrap.json", "yarn.lock"])
        }
        "yarn" => {
            (cache::folder(step, "YARN_CACHE_FOLDER", "yarn") + "\n~/.yarn/berry/cache", &["yarn.lock"])
        }
        "pnpm" => (
            step.job.variable("PNPM_HOME").unwrap_or("~/.local/share/pnpm".into()) + "/store",
            &["pnpm-lock.yaml"],
        ),
        other => return Err(StepError::failed(format!("`cache` must be npm, yarn or pnpm, not `{other}`"))),
    };
    let prefix = cache::key_for(step, &format!("setup-node-{manager}"));
    Ok(Some(ToolCache { prefix, falls_back: false, hash: cache::dependency_hash(step, files)?, paths }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version_in(text: &str) -> StepResult<Option<String>> {
        let read = |path: &str| {
            Ok(if path == "app/../root.json" { r#"{"volta": {"node": "16"}}"# } else { text }.into())
        };
        in_file("app/file", &read, MAX_EXTENDS)
    }

    #[test]
    fn each_kind_of_file_gives_its_version() {
        for (text, expected) in [
            ("# why\nv20.1.0\n", Some("v20.1.0")),
            ("20\n", Some("20")),
            (">=18 <21\n", Some(">=18 <21")),
            ("lts/*\n", Some("lts/*")),
            ("node\n", Some("node")),
            ("ruby 3.3.0\nnodejs\t20.1.0\n", Some("20.1.0")),
            ("ruby 3.3.0\nnode v22\n", Some("22")),
            ("[tools]\nruby = '3'\nnode = '22'\n", Some("22")),
            ("[tools]\nnode = { version = '24', postinstall = 'x' }\n", Some("24")),
            (
                r#"{"engines": {"node": ">=18"}, "devEngines": {"runtime": {"name": "node", "version": "^20"}}}"#,
                Some("^20"),
            ),
            (
                r#"{"devEngines": {"runtime": [{"name": "bun", "version": "1"}, {"name": "Node", "version": "22"}]}}"#,
                Some("22"),
            ),
            (r#"{"engines": {"node": ">=18"}, "volta": {"node": "18.1.0"}}"#, Some("18.1.0")),
            (r#"{"volta": {"extends": "../root.json"}}"#, Some("16")),
            ("{}", None),
            ("\n", None),
        ] {
            for text in [text.into(), text.replace('\n', "\r\n")] {
                assert_eq!(version_in(&text).unwrap().as_deref(), expected, "{text}");
            }
        }
        for text in ["ruby 3.3.0\n", "[tools]\nruby = '3'\n", "{ broken", r#"{"volta": {"extends": "file"}}"#]
        {
            assert!(version_in(text).is_err(), "{text}");
        }
    }

    #[test]
    fn aliases_become_ranges() {
        for (alias, range) in [("lts/*", "26"), ("lts/-1", "24"), ("lts/iron", "20"), ("current", "latest")] {
            assert_eq!(without_alias(alias, &LTS).unwrap(), range);
        }
        assert!(without_alias("lts/20", &LTS).is_err());
        for (day, major) in [
            (date(2019, 1, 1), "12"),
            (date(2024, 9, 13), "20"),
            (date(2024, 11, 1), "22"),
            (date(2027, 1, 1), "26"),
        ] {
            assert_eq!(without_alias("lts/*", lts_on(day)).unwrap(), major);
        }
    }
}
