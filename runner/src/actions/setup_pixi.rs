//! `prefix-dev/setup-pixi`. pixi itself is pinned, and its own lock pins what it installs.

use repro_envs::CondaSpec;

use super::{Action, Post, version};
use crate::github::HOME;
use crate::job::{ActionStep, StepResult};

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
        ]
    }

    fn run(&self, step: &mut ActionStep) -> StepResult<Option<Post>> {
        let spec = CondaSpec::tool(
            "/opt/hostedtoolcache/pixi/{version}",
            [version::spec("pixi", step.input("pixi-version"))],
        );
        let pixi = format!("{}/bin/pixi", version::install(step, "pixi", spec)?.0.path);
        let bin = format!("{HOME}/.pixi/bin");
        step.run(r#"mkdir -p "$2"; ln -sf "$1" "$2""#, &[&pixi, &bin])?;
        step.add_path(&bin)?;
        for line in step.input("global-environments").lines().filter(|line| !line.trim().is_empty()) {
            step.run(
                r#""$@""#,
                &[pixi.as_str(), "global", "install"]
                    .into_iter()
                    .chain(line.split_whitespace())
                    .collect::<Vec<_>>(),
            )?;
        }
        if !step.flag("run-install", true)? {
            return Ok(None);
        }

        let folder = step.workspace().join(step.input("working-directory"));
        let exists = |path: &std::path::Path| step.files().metadata(path).is_ok();
        let usual = if exists(&folder.join("pixi.toml")) { "pixi.toml" } else { "pyproject.toml" };
        let manifest = folder.join(step.input_or("manifest-path", usual));
        let frozen = step.flag("frozen", false)?;
        let locked = step.flag("locked", !frozen && exists(&manifest.with_file_name("pixi.lock")))?;
        let manifest = manifest.to_string_lossy();
        let flags = [(locked, "--locked"), (frozen, "--frozen")]
            .into_iter()
            .filter_map(|(set, flag)| set.then_some(flag));
        let options: Vec<&str> = ["--manifest-path", &manifest].into_iter().chain(flags).collect();
        let environments: Vec<&str> = step.input_or("environments", "default").split_whitespace().collect();
        for name in &environments {
            step.run(
                r#""$@""#,
                &[&[pixi.as_str(), "install", "--environment", name], &options[..]].concat(),
            )?;
        }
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
