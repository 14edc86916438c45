//! `pnpm/action-setup`.

use repro_core::{StepError, StepResult};
use repro_envs::CondaSpec;
use serde::Deserialize;
use serde_json::Value;

use super::cache::{self, ToolCache};
use super::version;
use crate::{Action, ActionContext, Post};

pub struct SetupPnpm;

/// One `pnpm install` that the input `run_install` asks for.
#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Install {
    recursive: bool,
    cwd: String,
    args: Vec<String>,
}

impl Action for SetupPnpm {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "version",
            "dest",
            "run_install",
            "package_json_file",
            "standalone",
            "cache",
            "cache_dependency_path",
        ]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let installs = installs(step.input("run_install"))?;
        let file = step.input_or("package_json_file", "package.json");
        let manifest = step.read_if_there(file)?.map(|text| parse_manifest(file, &text)).transpose()?;
        // Before v4, the input simply won over the manifest.
        let must_agree = !step.is_before((4, 0));
        let wanted = requested_version(step.input("version"), &manifest.unwrap_or_default(), must_agree)?;
        if wanted.contains("next") || wanted.contains('-') && !wanted.contains(" - ") {
            return Err(
                step.unsupported(&format!("`{wanted}` is no release, and only releases are on offer"))
            );
        }
        let spec =
            CondaSpec::requested("/opt/hostedtoolcache/pnpm/{version}", [version::spec("pnpm", &wanted)]);
        let (prefix, _) = version::install(step, "pnpm", spec)?;

        let dest = version::absolute(step.workspace(), step.input_or("dest", "~/setup-pnpm"));
        let home = format!("{dest}/node_modules/.bin");
        let standalone = step.flag("standalone", false)?.to_string();
        step.run(include_str!("files/link-pnpm.sh"), &[&prefix.path, &home, &standalone])?;
        step.add_path(&home)?;
        // From pnpm 11 on, the programs of global packages lie here.
        step.add_path(&format!("{home}/bin"))?;
        step.set_env("PNPM_HOME", &home)?;
        step.set_output("dest", &dest)?;
        step.set_output("bin_dest", &home)?;

        let save = if step.flag("cache", false)? { Some(restore_store(step, &home)?) } else { None };
        for Install { recursive, cwd, args } in installs {
            // The real action lets a shell split and expand the arguments.
            let verb = if recursive { "recursive install" } else { "install" };
            let folder = version::absolute(step.workspace(), &cwd);
            let script = format!(
                r#"cd "$1"; export PNPM_HOME=$2 PATH=$2/bin:$2:$PATH; pnpm {verb} {}"#,
                args.join(" ")
            );
            step.run(&script, &[&folder, &home])?;
        }
        Ok(save)
    }
}

fn parse_manifest(file: &str, text: &str) -> StepResult<Value> {
    let parsed = match file.ends_with(".yaml") {
        true => serde_yaml::from_str(text).map_err(|error| error.to_string()),
        false => serde_json::from_str(text).map_err(|error| error.to_string()),
    };
    parsed.map_err(|cause| StepError::failed(format!("{file}: {cause}")))
}

/// Returns the range of versions that the input `version` asks for, or else the project's manifest.
fn requested_version(given: &str, manifest: &Value, must_agree: bool) -> StepResult<String> {
    // A hash of the package may follow the version, after a `+`.
    let declared =
        manifest["packageManager"].as_str().and_then(|text| text.strip_prefix("pnpm@")?.split('+').next());
    let engine = &manifest["devEngines"]["packageManager"];
    let for_development = engine["version"].as_str().filter(|_| engine["name"] == "pnpm");
    match (given, declared) {
        ("", _) => for_development.or(declared).map(String::from).ok_or_else(|| {
            StepError::failed(
                "no version of pnpm is given: set `version`, or `packageManager` in package.json",
            )
        }),
        (_, Some(declared)) if must_agree && declared != given => Err(StepError::failed(format!(
            "`version` asks for pnpm {given}, but `packageManager` for {declared}: remove one of them"
        ))),
        // The registry's tag `latest-9` names the newest 9.x.
        _ => Ok(given.trim_start_matches("latest-").into()),
    }
}

/// Parses the input `run_install`, which is YAML.
fn installs(input: &str) -> StepResult<Vec<Install>> {
    let parse = || match serde_yaml::from_str(input)? {
        serde_yaml::Value::Null | serde_yaml::Value::Bool(false) => Ok(Vec::new()),
        serde_yaml::Value::Bool(true) => Ok(vec![Install { recursive: true, ..Install::default() }]),
        list @ serde_yaml::Value::Sequence(_) => serde_yaml::from_value(list),
        one => serde_yaml::from_value(one).map(|install| vec![install]),
    };
    parse().map_err(|error: serde_yaml::Error| StepError::failed(format!("`run_install`: {error}")))
}

fn restore_store(step: &mut ActionContext, home: &str) -> StepResult<Post> {
    let patterns = step.input_or("cache_dependency_path", "pnpm-lock.yaml");
    let hash = step.job.hash_files(patterns)?;
    if hash.is_empty() {
        let advice = "check the project out first, or set `cache_dependency_path`";
        return Err(StepError::failed(format!("`cache` needs a file that matches {patterns}: {advice}")));
    }
    let prefix = cache::key_for(step, "setup-pnpm");
    ToolCache { prefix, falls_back: false, hash, paths: format!("{home}/store") }.restore(step)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_version_comes_from_the_input_or_the_manifest() {
        let declared = json!({"packageManager": "pnpm@9.1.0+sha512.00"});
        let both = json!({"packageManager": "pnpm@9.1.0", "devEngines": {"packageManager": {"name": "pnpm", "version": "^10"}}});
        let other = json!({"packageManager": "yarn@4.0.0"});
        for (given, manifest, must_agree, expected) in [
            ("", &declared, true, Some("9.1.0")),
            ("", &both, true, Some("^10")),
            ("9.1.0", &declared, true, Some("9.1.0")),
            ("9", &declared, true, None),
            ("9", &declared, false, Some("9")),
            ("latest-8", &other, true, Some("8")),
            ("", &other, true, None),
        ] {
            assert_eq!(
                requested_version(given, manifest, must_agree).ok().as_deref(),
                expected,
                "{given} {manifest}"
            );
        }
    }

    #[test]
    fn run_install_takes_a_flag_a_mapping_or_a_list() {
        for (input, count) in [("", 0), ("null", 0), ("false", 0), ("true", 1), ("- cwd: a\n- cwd: b", 2)] {
            assert_eq!(installs(input).unwrap().len(), count, "{input}");
        }
        let expected = Install { recursive: false, cwd: "app".into(), args: vec!["--prod".into()] };
        assert_eq!(installs("cwd: app\nargs: [--prod]").unwrap(), [expected]);
        assert!(installs("args: --prod").is_err());
    }
}
