//! `mamba-org/setup-micromamba`.

use repro_core::{HOME, StepError, StepResult};
use repro_envs::CondaSpec;

use super::cache::{self, ToolCache};
use super::conda_environment::{self, EnvironmentRequest};
use super::version;
use crate::{Action, ActionContext, Post};

const ROOT: &str = "/opt/micromamba";

/// These options of `micromamba create` add and remove no package.
const HARMLESS_OPTIONS: [&str; 9] = [
    "-q",
    "--quiet",
    "-v",
    "--verbose",
    "-y",
    "--yes",
    "--always-copy",
    "--override-channels",
    "--strict-channel-priority",
];

pub struct SetupMicromamba;

impl Action for SetupMicromamba {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "condarc",
            "condarc-file",
            "create-args",
            "environment-file",
            "environment-name",
            "generate-run-shell",
            "init-shell",
            "micromamba-version",
            "log-level",
            "post-cleanup",
            "cache-downloads",
            "cache-downloads-key",
            // The environment is a layer, so it is always in the store.
            "cache-environment",
            "cache-environment-key",
        ]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        // A version such as `1.5.8-0` ends with a build number.
        let range = step.input("micromamba-version").split('-').next().unwrap_or_default();
        let spec = CondaSpec::tool(
            "/opt/hostedtoolcache/micromamba/{version}",
            [version::spec("micromamba", range)],
        );
        let program = format!("{}/bin/micromamba", version::install(step, "micromamba", spec)?.0.path);
        let bin = format!("{HOME}/micromamba-bin");
        step.run(r#"mkdir -p "$2" "$3"; ln -sf "$1" "$2""#, &[&program, &bin, ROOT])?;
        step.add_path(&bin)?;
        step.set_env("MAMBA_ROOT_PREFIX", ROOT)?;
        step.set_env("MAMBA_EXE", &program)?;

        let mut request = EnvironmentRequest::read(step)?;
        let words = shlex::split(step.input("create-args"))
            .ok_or_else(|| StepError::failed("`create-args` has an open quote"))?;
        let mut words = words.into_iter();
        while let Some(word) = words.next() {
            match word.as_str() {
                "-c" | "--channel" => request.file.channels.extend(words.next()),
                option if HARMLESS_OPTIONS.contains(&option) => {
                    step.warn(&format!("`{option}` in the input `create-args` is ignored"))?
                }
                option if option.starts_with('-') => {
                    step.refuse(&format!("`{option}` in the input `create-args` cannot be honoured"))?
                }
                _ => request.add(step, word),
            }
        }
        let name = step.non_empty("environment-name").map(String::from).or(request.file.name.clone());
        let mut profile = format!("eval \"$({program} shell hook --shell bash)\"");
        match name {
            Some(name) => {
                let prefix = conda_environment::prefix(step, ROOT, &name)?;
                request.install(step, &prefix)?;
                step.set_output("environment-path", &prefix)?;
                profile += &format!("\nmicromamba activate {prefix}");
                if step.flag("generate-run-shell", true)? {
                    let shell = format!("#!/bin/sh\nexec {program} run -p {prefix} bash -e \"$1\"");
                    step.run(
                        r#"echo "$1" > "$2"; chmod +x "$2""#,
                        &[&shell, &format!("{bin}/micromamba-shell")],
                    )?;
                }
            }
            None if request.file.packages.is_empty() => {}
            None => return Err(StepError::failed("the environment needs a name: set `environment-name`")),
        }
        if step.input_or("init-shell", "bash").split_whitespace().any(|shell| shell == "bash") {
            conda_environment::add_to_profile(step, &profile)?;
        }
        let key = step.input("cache-downloads-key");
        if !step.flag("cache-downloads", !key.is_empty())? {
            return Ok(None);
        }
        step.run(r#"mkdir -p "$1/pkgs""#, &[ROOT])?;
        let prefix = cache::key_for(step, "micromamba-downloads").value("cache-downloads-key", key);
        ToolCache { prefix, falls_back: false, hash: String::new(), paths: format!("{ROOT}/pkgs") }
            .restore(step)
            .map(Some)
    }
}
