//! `actions/setup-node`. yarn comes along, as it is on GitHub's runners.

use repro_core::{StepError, StepResult, TEMP};
use repro_envs::{Spec, Tool};
use repro_workflow::Arch;

use super::cache::{self, ToolCache};
use super::version;
use crate::{Action, ActionContext, ActionInputs, Post};

/// The long-term releases, the newest first.
const LTS: [(&str, &str); 7] = [
    ("krypton", "24"),
    ("jod", "22"),
    ("iron", "20"),
    ("hydrogen", "18"),
    ("gallium", "16"),
    ("fermium", "14"),
    ("erbium", "12"),
];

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
        ]
    }

    fn declare(&self, _: &ActionInputs, spec: &mut Spec) {
        spec.tools.remove(&Tool::Node);
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        step.refuse_unless("architecture", &[Arch::HOST.name()])?;
        let wanted = match (step.input("node-version"), step.input("node-version-file")) {
            ("", file) if file.ends_with(".json") => {
                let manifest: serde_json::Value = serde_json::from_str(&step.read(file)?).unwrap_or_default();
                manifest["volta"]["node"]
                    .as_str()
                    .or(manifest["engines"]["node"].as_str())
                    .unwrap_or_default()
                    .into()
            }
            ("", file) if !file.is_empty() => version::in_plain_file(&step.read(file)?, "nodejs"),
            (given, _) => given.to_lowercase(),
        };
        let range = match wanted.strip_prefix("lts/") {
            Some(name) => {
                let back = if name == "*" {
                    Some(0)
                } else {
                    name.strip_prefix('-').and_then(|count| count.parse().ok())
                };
                LTS.iter()
                    .find(|(known, _)| *known == name)
                    .or(back.and_then(|back| LTS.get(back)))
                    .map_or(name, |(_, major)| major)
            }
            None if ["node", "current"].contains(&wanted.as_str()) => "latest",
            None => &wanted,
        };
        let (role, mut spec) = Tool::Node.spec();
        if !range.is_empty() {
            spec.packages[0] = version::spec("nodejs", range);
        }
        let (prefix, version) = version::install(step, role, spec)?;
        step.add_path(&format!("{}/bin", prefix.path))?;
        step.set_output("node-version", &format!("v{version}"))?;
        step.set_output("cache-hit", "false")?;
        if !step.input("registry-url").is_empty() && !step.settings.is_format_1 {
            use_registry(step)?;
        }
        tool_cache(step)?.map(|cache| cache.restore(step)).transpose()
    }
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
    // yarn refuses settings that name a variable which is not set.
    if step.job.variable("NODE_AUTH_TOKEN").is_none() {
        step.set_env("NODE_AUTH_TOKEN", "")?;
    }
    Ok(())
}

fn tool_cache(step: &ActionContext) -> StepResult<Option<ToolCache>> {
    let manager = step.input("cache");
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
