//! `prefix-dev/setup-pixi`. pixi itself is pinned, and its own lock pins what it installs.

use repro_envs::CondaSpec;
use repro_model::Digest;

use super::{Action, Post, cache, version};
use crate::github::HOME;
use crate::job::{ActionStep, Keyed, StepResult, Wanted};

pub struct SetupPixi;

impl Action for SetupPixi {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "pixi-version",
            "manifest-path",
            "working-directory",
            "run-install",
            "environments",
            "global-environments",
            "activate-environment",
            "locked",
            "frozen",
            "log-level",
            "post-cleanup",
            "cache",
            "cache-key",
            "cache-write",
            "global-cache",
            "global-cache-key",
        ]
    }

    fn unsupported_inputs(&self) -> &'static [&'static str] {
        &["pixi-url"]
    }

    fn run(&self, step: &mut ActionStep) -> StepResult<Option<Post>> {
        let spec = CondaSpec::tool(
            "/opt/hostedtoolcache/pixi/{version}",
            [version::spec("pixi", step.input("pixi-version"))],
        );
        let (prefix, version) = version::install(step, "pixi", spec)?;
        let pixi = format!("{}/bin/pixi", prefix.path);
        let key = |step: &ActionStep, input: &str| {
            let prefix = cache::key_for(step, step.input_or(input, "pixi").trim_end_matches('-'));
            prefix.value("pixi", &version).text("-")
        };
        let bin = format!("{HOME}/.pixi/bin");
        step.run(r#"mkdir -p "$2"; ln -sf "$1" "$2""#, &[&pixi, &bin])?;
        step.add_path(&bin)?;
        let globals = step.input("global-environments");
        let global_key =
            key(step, "global-cache-key").value("global-environments", &Digest::of(globals).hex());
        let global_key = (step.flag("global-cache", false)? && !globals.is_empty()).then_some(global_key);
        with_cache(step, global_key, "~/.pixi/envs", |step| {
            globals.lines().filter(|line| !line.trim().is_empty()).try_for_each(|line| {
                let words = [pixi.as_str(), "global", "install"].into_iter().chain(line.split_whitespace());
                step.run(r#""$@""#, &words.collect::<Vec<_>>())
            })
        })?;
        if !step.flag("run-install", true)? {
            return Ok(None);
        }

        let folder = step.workspace().join(step.input("working-directory"));
        let exists = |path: &std::path::Path| step.files().metadata(path).is_ok();
        let usual = if exists(&folder.join("pixi.toml")) { "pixi.toml" } else { "pyproject.toml" };
        let manifest = folder.join(step.input_or("manifest-path", usual));
        let frozen = step.flag("frozen", false)?;
        let locked = step.flag("locked", !frozen && exists(&manifest.with_file_name("pixi.lock")))?;
        let hash = step.hash_files(&manifest.with_file_name("pixi.lock").to_string_lossy())?;
        let (installed, manifest) = (manifest.with_file_name(".pixi"), manifest.to_string_lossy());
        let flags = [(locked, "--locked"), (frozen, "--frozen")]
            .into_iter()
            .filter_map(|(set, flag)| set.then_some(flag));
        let options: Vec<&str> = ["--manifest-path", &manifest].into_iter().chain(flags).collect();
        let environments: Vec<&str> = step.input_or("environments", "default").split_whitespace().collect();
        let own_key = key(step, "cache-key").value("environments", &environments.join("+")).text("-");
        let own_key =
            (step.flag("cache", true)? && !hash.is_empty()).then(|| own_key.value("the lock", &hash));
        with_cache(step, own_key, &installed.to_string_lossy(), |step| {
            environments.iter().try_for_each(|name| {
                step.run(
                    r#""$@""#,
                    &[&[pixi.as_str(), "install", "--environment", name], &options[..]].concat(),
                )
            })
        })?;
        let active = match step.input_or("activate-environment", "false") {
            "false" => return Ok(None),
            "true" => environments[0],
            name => name,
        };
        let hook = shlex::try_join(
            [pixi.as_str(), "shell-hook", "--shell", "bash", "--environment", active]
                .into_iter()
                .chain(options),
        );
        step.keep_variables_of(&format!(
            "hook=$({}) || exit; eval \"$hook\"; unset PS1",
            hook.unwrap_or_default()
        ))?;
        Ok(None)
    }
}

/// Saves at once, so that the entry holds only what `install` made.
fn with_cache(
    step: &mut ActionStep,
    key: Option<Keyed>,
    folder: &str,
    install: impl FnOnce(&mut ActionStep) -> StepResult,
) -> StepResult {
    let Some(key) = key else { return install(step) };
    let wanted = Wanted { key, restore_keys: Vec::new(), paths: folder.into() };
    let is_hit = step.restore_cache(&wanted, false)?.is_some();
    install(step)?;
    if !is_hit && step.flag("cache-write", true)? { step.save_cache(&wanted) } else { Ok(()) }
}
