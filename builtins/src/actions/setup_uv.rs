//! `astral-sh/setup-uv`.

use repro_core::{StepResult, TEMP};
use repro_envs::CondaSpec;

use super::cache::{self, ToolCache};
use super::{setup_python, version};
use crate::{Action, ActionContext, Post};

const DEPENDENCY_FILES: &str = "**/*requirements*.txt\n**/*requirements*.in\n**/*constraints*.txt\n\
                                **/*constraints*.in\n**/pyproject.toml\n**/uv.lock\n**/*.py.lock";

pub struct SetupUv;

impl Action for SetupUv {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "version",
            "version-file",
            "python-version",
            "activate-environment",
            "venv-path",
            "no-project",
            "working-directory",
            "tool-dir",
            "tool-bin-dir",
            "enable-cache",
            "cache-dependency-glob",
            "cache-suffix",
            "cache-local-path",
            "restore-cache",
            "save-cache",
            "prune-cache",
            "ignore-nothing-to-cache",
            "github-token",
            "quiet",
            "resolution-strategy",
        ]
    }

    fn unsupported_inputs(&self) -> &'static [&'static str] {
        &["manifest-file"]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        step.refuse_unless("resolution-strategy", &["highest"])?;
        let folder = step.workspace().join(step.input("working-directory"));
        let within = |path: &str| folder.join(path).to_string_lossy().into_owned();
        let mut range = step.input("version").to_owned();
        if range.is_empty() && !step.input("version-file").is_empty() {
            // The text is read again below. This read only fails the step if the named file is missing.
            step.read(&within(step.input("version-file")))?;
        }
        for file in [step.input("version-file"), "uv.toml", "pyproject.toml"]
            .into_iter()
            .filter(|file| !file.is_empty())
        {
            if let Some(text) = step.read_if_there(&within(file))?.filter(|_| range.is_empty()) {
                let required = ["required-version", "tool.uv.required-version"]
                    .iter()
                    .find_map(|path| version::in_toml(&text, path));
                range = if file.ends_with(".toml") {
                    required.unwrap_or_default()
                } else {
                    version::in_plain_file(&text, "uv")
                };
            }
        }
        let spec = CondaSpec::tool("/opt/hostedtoolcache/uv/{version}", [version::spec("uv", &range)]);
        let (prefix, version) = version::install(step, "uv", spec)?;
        let uv = format!("{}/bin/uv", prefix.path);
        step.add_path(&format!("{}/bin", prefix.path))?;
        for (name, value) in [("uv-version", &version), ("uv-path", &uv), ("uvx-path", &format!("{uv}x"))] {
            step.set_output(name, value)?;
        }
        for (input, variable) in [
            ("tool-dir", "UV_TOOL_DIR"),
            ("tool-bin-dir", "UV_TOOL_BIN_DIR"),
            ("cache-local-path", "UV_CACHE_DIR"),
        ] {
            if let Some(path) = step.non_empty(input) {
                step.set_env(variable, path)?;
            }
        }

        // uv would download a Python that nothing pins, so it finds ours on PATH instead.
        let wanted = step.input("python-version");
        let mut python = "python3".to_owned();
        if !wanted.is_empty() {
            let bin = format!("{}/bin", setup_python::install(step, wanted)?.0.path);
            step.add_path(&bin)?;
            step.set_env("UV_PYTHON", wanted)?;
            python = format!("{bin}/python");
        }
        step.set_output("python-version", wanted)?;
        // In v5, and only there, `python-version` also activates an environment.
        let is_implied = !wanted.is_empty() && step.is_before((6, 0)) && !step.is_before((5, 0));
        if step.flag("activate-environment", is_implied)? {
            let venv = within(step.input_or("venv-path", ".venv"));
            step.run(r#""$1" venv --no-project --python "$2" "$3""#, &[&uv, &python, &venv])?;
            step.add_path(&format!("{venv}/bin"))?;
            step.set_env("VIRTUAL_ENV", &venv)?;
            step.set_output("venv", &venv)?;
        }
        step.set_output("cache-hit", "false")?;
        step.set_output("python-cache-hit", "false")?;
        let is_auto =
            step.input_or("enable-cache", if step.is_before((5, 0)) { "false" } else { "auto" }) == "auto";
        if is_auto || step.flag("enable-cache", false)? { use_cache(step, uv) } else { Ok(None) }
    }
}

fn use_cache(step: &mut ActionContext, uv: String) -> StepResult<Option<Post>> {
    let folder = step.job.variable("UV_CACHE_DIR").unwrap_or(format!("{TEMP}/setup-uv-cache"));
    step.set_env("UV_CACHE_DIR", &folder)?;
    let prefix =
        cache::key_for(step, "setup-uv").value("Python", &step.input("python-version").replace(',', "_"));
    let cache = ToolCache {
        prefix: prefix.text("-").value("cache-suffix", step.input("cache-suffix")).text("-"),
        falls_back: false,
        hash: step.job.hash_files(step.given("cache-dependency-glob").unwrap_or(DEPENDENCY_FILES))?,
        paths: folder.clone(),
    };
    let save = if step.flag("restore-cache", true)? {
        cache.restore(step)?
    } else {
        cache::save_at_end(cache.into_query(), false)
    };
    let run = move |step: &mut ActionContext| {
        if step.files().metadata(&step.workspace().join(&folder)).is_err() {
            return step.print("Cache not saved: uv has cached nothing");
        }
        // GitHub prunes by default, to spare an upload. The store takes only what is new.
        if step.flag("prune-cache", false)? {
            step.run(r#""$1" cache prune --ci --cache-dir "$2""#, &[&uv, &folder])?;
        }
        (save.run)(step)
    };
    Ok(step.flag("save-cache", true)?.then(|| Post { only_after_success: true, run: Box::new(run) }))
}
