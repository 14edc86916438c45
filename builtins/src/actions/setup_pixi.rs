//! `prefix-dev/setup-pixi`. pixi itself is pinned, and its own lock pins what it installs.

use repro_core::{HOME, StepResult};
use repro_envs::CondaSpec;
use repro_model::Digest;

use super::{cache, version};
use crate::{Action, ActionContext, CacheKey, CacheQuery, Post};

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

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let spec = CondaSpec::requested(
            "/opt/hostedtoolcache/pixi/{version}",
            [version::spec("pixi", step.input("pixi-version"))],
        );
        let (prefix, version) = version::install(step, "pixi", spec)?;
        let pixi = format!("{}/bin/pixi", prefix.path);
        let key = |step: &ActionContext, input: &str| {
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
            for line in step.input_lines("global-environments") {
                let words = [pixi.as_str(), "global", "install"].into_iter().chain(line.split_whitespace());
                step.run(r#""$@""#, &words.collect::<Vec<_>>())?;
            }
            Ok(())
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
        let hash = step.job.hash_files(&manifest.with_file_name("pixi.lock").to_string_lossy())?;
        let installed = manifest.with_file_name(".pixi");
        let manifest = manifest.to_string_lossy();
        let mut options = vec!["--manifest-path", &manifest];
        if locked {
            options.push("--locked");
        }
        if frozen {
            options.push("--frozen");
        }
        let environments: Vec<&str> = step.input_or("environments", "default").split_whitespace().collect();
        let own_key = key(step, "cache-key").value("environments", &environments.join("+")).text("-");
        let own_key =
            (step.flag("cache", true)? && !hash.is_empty()).then(|| own_key.value("the lock", &hash));
        with_cache(step, own_key, &installed.to_string_lossy(), |step| {
            for name in &environments {
                step.run(
                    r#""$@""#,
                    &[&[pixi.as_str(), "install", "--environment", name], &options[..]].concat(),
                )?;
            }
            Ok(())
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
        step.job.keep_variables_of(&format!(
            "hook=$({}) || exit; eval \"$hook\"; unset PS1",
            hook.unwrap_or_default()
        ))?;
        Ok(None)
    }
}

/// Runs `install` between restoring and saving the cache. It saves at once, so that the entry holds only what `install`
/// made.
fn with_cache(
    step: &mut ActionContext,
    key: Option<CacheKey>,
    folder: &str,
    install: impl FnOnce(&mut ActionContext) -> StepResult,
) -> StepResult {
    let Some(key) = key else { return install(step) };
    let query = CacheQuery { key, restore_keys: Vec::new(), paths: folder.into() };
    let is_hit = step.job.restore_cache(&query, false)?.is_some();
    install(step)?;
    if !is_hit && step.flag("cache-write", true)? { step.job.save_cache(&query) } else { Ok(()) }
}
