//! `actions/setup-python`.

use repro_core::{StepError, StepResult};
use repro_envs::{CondaSpec, Prefix};
use repro_workflow::Arch;

use super::cache::{self, ToolCache};
use super::version;
use crate::{Action, ActionContext, Post};

pub struct SetupPython;

impl Action for SetupPython {
    fn inputs(&self) -> &'static [&'static str] {
        // The lock decides what is latest, and only releases are on offer.
        &[
            "python-version",
            "python-version-file",
            "architecture",
            "update-environment",
            "freethreaded",
            "pip-version",
            "cache",
            "cache-dependency-path",
            "token",
            "check-latest",
            "allow-prereleases",
        ]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        step.ignore_unless("architecture", &[Arch::HOST.name()])?;
        let wanted = requested_versions(step)?;
        if wanted.is_empty() {
            step.warn("no Python version is given, so the one on PATH is used")?;
        }
        let mut last = String::new();
        for range in wanted.lines().map(str::trim).filter(|range| !range.is_empty()) {
            let (prefix, version) = install(step, range)?;
            if step.flag("update-environment", true)? {
                update_environment(step, &prefix)?;
            }
            step.set_output("python-version", &version)?;
            step.set_output("python-path", &format!("{}/bin/python", prefix.path))?;
            last = version;
        }
        step.set_output("cache-hit", "false")?;
        tool_cache(step, &last)?.map(|cache| cache.restore(step)).transpose()
    }
}

fn update_environment(step: &mut ActionContext, prefix: &Prefix) -> StepResult {
    let path = &prefix.path;
    for name in ["pythonLocation", "Python_ROOT_DIR", "Python2_ROOT_DIR", "Python3_ROOT_DIR"] {
        step.set_env(name, path)?;
    }
    step.set_env("PKG_CONFIG_PATH", &format!("{path}/lib/pkgconfig"))?;
    if prefix.has_only_libpython() {
        let library = format!("{path}/lib");
        match step.job.variable("LD_LIBRARY_PATH") {
            None => step.set_env("LD_LIBRARY_PATH", &library)?,
            Some(others) if others.split(':').any(|other| other == library) => {}
            Some(others) => step.set_env("LD_LIBRARY_PATH", &format!("{library}:{others}"))?,
        }
        step.add_path(path)?;
    }
    step.add_path(&format!("{path}/bin"))
}

fn tool_cache(step: &ActionContext, python: &str) -> StepResult<Option<ToolCache>> {
    let manager = step.input("cache");
    let (paths, files): (String, &[&str]) = match manager {
        "" => return Ok(None),
        "pip" => (cache::folder(step, "PIP_CACHE_DIR", "pip"), &["**/requirements.txt", "**/pyproject.toml"]),
        "pipenv" => {
            let usual = step.job.variable("WORKON_HOME").unwrap_or("~/.local/share/virtualenvs".into());
            (
                step.job.variable("PIPENV_VENV_IN_PROJECT").map_or(usual, |_| ".venv".into()),
                &["**/Pipfile.lock"],
            )
        }
        "poetry" => {
            let own =
                step.read_if_there("poetry.toml")?.is_some_and(|text| text.contains("in-project = true"))
                    || step.job.variable("POETRY_VIRTUALENVS_IN_PROJECT").is_some();
            let usual = cache::folder(step, "POETRY_CACHE_DIR", "pypoetry") + "/virtualenvs";
            (if own { usual + "\n.venv" } else { usual }, &["**/poetry.lock"])
        }
        other => {
            return Err(StepError::failed(format!("`cache` must be pip, pipenv or poetry, not `{other}`")));
        }
    };
    let prefix = cache::key_for(step, &format!("setup-python-{manager}")).value("Python", python).text("-");
    Ok(Some(ToolCache {
        prefix,
        falls_back: manager == "pip",
        hash: cache::dependency_hash(step, files)?,
        paths,
    }))
}

/// Returns the requested versions or ranges, one on each line. The last becomes the default.
fn requested_versions(step: &ActionContext) -> StepResult<String> {
    if step.settings.is_format_1 {
        return requested_in_format_1(step);
    }
    match (step.input("python-version"), step.input("python-version-file")) {
        ("", "") => in_file(".python-version", &step.read_if_there(".python-version")?.unwrap_or_default()),
        ("", file) => in_file(file, &step.read(file)?),
        (given, _) => Ok(given.into()),
    }
}

/// Returns the versions that a file asks for, one on each line.
fn in_file(file: &str, text: &str) -> StepResult<String> {
    if file.ends_with(".toml") {
        let document = version::parse_toml(file, text)?;
        let range = match document.get("project") {
            Some(project) => &project["requires-python"],
            None => &document["tool"]["poetry"]["dependencies"]["python"],
        };
        // The real action reads the range as semver, where `~=3.10` stays within 3.10 and `!=` means nothing.
        let bounds = range.as_str().unwrap_or_default().split(',').filter(|bound| !bound.contains("!="));
        Ok(bounds.collect::<Vec<_>>().join(",").replace("~=", "~"))
    } else if file.contains(".tool-versions") {
        // The real action passes over a line with several versions.
        Ok(if let [only] = version::in_tool_versions(text, "python")[..] {
            only.into()
        } else {
            String::new()
        })
    } else if file.contains("Pipfile") {
        let requires = &version::parse_toml(file, text)?["requires"];
        let wanted = requires["python_full_version"].as_str().or(requires["python_version"].as_str());
        Ok(wanted.unwrap_or_default().into())
    } else {
        // pyenv-virtualenv writes `3.10/envs/NAME`.
        Ok(version::lines(text).filter_map(|line| line.split('/').next()).collect::<Vec<_>>().join("\n"))
    }
}

fn requested_in_format_1(step: &ActionContext) -> StepResult<String> {
    match (step.input("python-version"), step.input("python-version-file")) {
        ("", "") => Ok(step
            .read_if_there(".python-version")?
            .map(|text| version::in_plain_file(&text, "python"))
            .unwrap_or_default()),
        ("", file) if file.ends_with(".toml") => {
            let text = step.read(file)?;
            let range = ["project.requires-python", "tool.poetry.dependencies.python"]
                .iter()
                .find_map(|path| version::in_toml(&text, path));
            range.ok_or_else(|| StepError::failed(format!("{file} names no Python version")))
        }
        ("", file) => Ok(version::in_plain_file(&step.read(file)?, "python")),
        (given, _) => Ok(given.into()),
    }
}

/// Adds a Python with pip, and returns it with its version.
pub fn install(step: &mut ActionContext, range: &str) -> StepResult<(Prefix, String)> {
    let range = range.strip_suffix("-dev").unwrap_or(range);
    if is_pre_release(range) {
        step.refuse(&format!("`{range}` is no release of Python, and only releases are on offer"))?;
    }
    if range.strip_prefix("pypy").is_some_and(|rest| rest.trim_start_matches('-').starts_with("3.11")) {
        // conda-forge's last PyPy is 3.9.
        let path = format!("/opt/hostedtoolcache/PyPy/3.11/{}", Arch::HOST.name().to_lowercase());
        let layer = step.add_layers(&[step.origin(range)], |environment| environment.add_pypy(&path))?;
        let release = layer.version_of("pypy3").and_then(|version| version.split(['+', '-']).next());
        let version = format!("pypy3.11-{}", release.unwrap_or_default());
        step.print(&format!("{version} is at {path}"))?;
        return Ok((Prefix { path, layer }, version));
    }
    let pip = version::spec("pip", step.input("pip-version"));
    let (folder, packages) =
        match (range.strip_prefix("pypy"), range.strip_suffix('t').filter(|_| range != "latest")) {
            (Some(python), _) => {
                let minor = python.trim_start_matches('-').split('-').next().unwrap_or_default();
                ("PyPy", vec![version::spec("python", minor), "pypy".into(), pip])
            }
            (_, threaded) if threaded.is_some() || step.flag("freethreaded", false)? => (
                "Python-freethreaded",
                vec![version::spec("python", threaded.unwrap_or(range)), "python-freethreading".into(), pip],
            ),
            _ => ("Python", vec![version::spec("python", range), pip]),
        };
    let prefix = format!("/opt/hostedtoolcache/{folder}/{{version}}/{}", Arch::HOST.name().to_lowercase());
    version::install(step, "python", CondaSpec::hosted_python(&prefix, packages))
}

/// Whether it names one pre-release. A range that only starts at one, such as `3.13.0-alpha - 3.13`, allows releases.
fn is_pre_release(range: &str) -> bool {
    let is_exact = range.starts_with(char::is_numeric) && !range.contains([' ', '|']);
    is_exact && ["-alpha", "-beta", "-rc"].iter().any(|kind| range.contains(kind))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_exact_pre_release_is_refused() {
        let ranges =
            ["3.14.0-rc.1", "3.13.0-beta.2", "3.13.0-alpha - 3.13", "~3.13.0-rc.1", "3.13", "pypy-3.11"];
        assert_eq!(ranges.map(is_pre_release), [true, true, false, false, false, false]);
    }

    #[test]
    fn each_kind_of_file_gives_its_versions() {
        for (file, text, expected) in [
            (".python-version", "# both\n3.11\n\n3.12/envs/app\n", "3.11\n3.12"),
            (".tool-versions", "nodejs 20\n# python 2\npython\tv3.12.1\n", "3.12.1"),
            (".tool-versions", "nodejs 20\n", ""),
            ("app/Pipfile", "[requires]\npython_version = '3.9'\n", "3.9"),
            ("Pipfile", "[requires]\npython_version = '3.9'\npython_full_version = '3.9.7'\n", "3.9.7"),
            ("pyproject.toml", "[project]\nrequires-python = '~=3.10, !=3.10.2'\n", "~3.10"),
            ("pyproject.toml", "[tool.poetry.dependencies]\npython = '^3.9'\n", "^3.9"),
            ("pyproject.toml", "[project]\n[tool.poetry.dependencies]\npython = '^3.9'\n", ""),
        ] {
            for text in [text.into(), text.replace('\n', "\r\n")] {
                assert_eq!(in_file(file, &text).unwrap(), expected, "{text}");
            }
        }
        assert!(in_file("Pipfile", "[requires").is_err());
    }
}
