//! `astral-sh/setup-uv`.

use std::path::PathBuf;

use repro_core::{HOME, StepError, StepResult, TEMP};
use repro_envs::CondaSpec;
use serde_json::Value;

use super::cache::{self, ToolCache};
use super::{setup_python, version};
use crate::{Action, ActionContext, Post};

const DEPENDENCY_FILES: &str = "**/*requirements*.txt\n**/*requirements*.in\n**/*constraints*.txt\n\
                                **/*constraints*.in\n**/pyproject.toml\n**/uv.lock\n**/*.py.lock";

/// The newest uv that each release of the real action has a checksum for, which is what `latest-known` means.
const LATEST_KNOWN: [(&str, &str); 2] = [("v10.0.0", "0.12.3"), ("v10.0.1", "0.12.4")];

pub struct SetupUv;

impl Action for SetupUv {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "version",
            "version-file",
            "pyproject-file",
            "uv-file",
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
            "ignore-empty-workdir",
            "download-from-astral-mirror",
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
        let is_format_1 = step.settings.is_format_1;
        let range = if is_format_1 { requested_in_format_1(step)? } else { requested_version(step)? };
        let spec = CondaSpec::requested("/opt/hostedtoolcache/uv/{version}", [version::spec("uv", &range)]);
        let (prefix, version) = version::install(step, "uv", spec)?;
        let uv = format!("{}/bin/uv", prefix.path);
        if is_format_1 {
            step.add_path(&format!("{}/bin", prefix.path))?;
        } else if step.job.variable("UV_NO_MODIFY_PATH").is_none() {
            step.add_path(&tool_bin_folder(step))?;
            step.add_path(&format!("{}/bin", prefix.path))?;
        }
        for (name, value) in [("uv-version", &version), ("uv-path", &uv), ("uvx-path", &format!("{uv}x"))] {
            step.set_output(name, value)?;
        }
        for (input, variable) in [
            ("tool-dir", "UV_TOOL_DIR"),
            ("tool-bin-dir", "UV_TOOL_BIN_DIR"),
            ("cache-local-path", "UV_CACHE_DIR"),
        ] {
            if let Some(path) = step.non_empty(input) {
                step.set_env(variable, &if is_format_1 { path.into() } else { within(step, path) })?;
            }
        }
        if !is_format_1 && !step.is_before((7, 0)) && step.job.variable("UV_PYTHON_INSTALL_DIR").is_none() {
            step.set_env("UV_PYTHON_INSTALL_DIR", &format!("{TEMP}/uv-python-dir"))?;
        }

        // uv would download a Python that nothing pins, so it finds ours on PATH instead.
        let wanted = requested_python(step)?;
        let mut python = is_format_1.then(|| "python3".to_owned());
        if !wanted.is_empty() {
            let bin = install_python(step, &wanted)?;
            step.add_path(&bin)?;
            step.set_env("UV_PYTHON", &wanted)?;
            python = Some(format!("{bin}/python"));
        }
        // In v5, and only there, `python-version` also activates an environment.
        let is_implied = !wanted.is_empty() && step.is_before((6, 0)) && !step.is_before((5, 0));
        if step.flag("activate-environment", is_implied)? {
            activate_environment(step, &uv, python)?;
        }
        let python_version = match wanted.is_empty() && !is_format_1 {
            true => find_python(step, &uv, &[])?.unwrap_or("unknown".into()),
            false => wanted,
        };
        step.set_output("python-version", &python_version)?;
        step.set_output("cache-hit", "false")?;
        step.set_output("python-cache-hit", "false")?;
        let is_auto =
            step.input_or("enable-cache", if step.is_before((5, 0)) { "false" } else { "auto" }) == "auto";
        if is_auto || step.flag("enable-cache", false)? { use_cache(step, uv) } else { Ok(None) }
    }
}

fn working_directory(step: &ActionContext) -> PathBuf {
    step.workspace().join(step.input("working-directory"))
}

/// Makes a path absolute that starts at `working-directory`.
fn within(step: &ActionContext, path: &str) -> String {
    match step.settings.is_format_1 {
        true => working_directory(step).join(path).to_string_lossy().into_owned(),
        false => version::absolute(&working_directory(step), path),
    }
}

/// Returns the folder in which `uv tool install` puts programs.
fn tool_bin_folder(step: &ActionContext) -> String {
    let given = step.non_empty("tool-bin-dir").map(|path| within(step, path));
    given
        .or(step.job.variable("XDG_BIN_HOME"))
        .or(step.job.variable("XDG_DATA_HOME").map(|data| format!("{data}/../bin")))
        .unwrap_or(format!("{HOME}/.local/bin"))
}

/// Returns the range of uv's versions that the step asks for. An empty one stands for the newest.
fn requested_version(step: &mut ActionContext) -> StepResult<String> {
    match step.input("version") {
        "" => {}
        "latest-known" => {
            if let Some((_, uv)) = LATEST_KNOWN.iter().find(|(release, _)| *release == step.git_ref()) {
                return Ok((*uv).into());
            }
            step.warn("`latest-known` is taken as the newest uv, which the lock then keeps")?;
            return Ok(String::new());
        }
        given => return Ok(given.into()),
    }
    // Before v6.4, the real action did not look among a project's dependencies.
    let reads_dependencies = !step.is_before((6, 4));
    if let Some(file) = step.non_empty("version-file") {
        let found = in_file(file, &step.read(&within(step, file))?, true)?;
        return found.ok_or_else(|| StepError::failed(format!("{file} names no version of uv")));
    }
    for file in [step.input_or("uv-file", "uv.toml"), step.input_or("pyproject-file", "pyproject.toml")] {
        let text = step.read_if_there(&within(step, file))?.unwrap_or_default();
        match in_file(file, &text, reads_dependencies) {
            Ok(Some(range)) => return Ok(range),
            Ok(None) => {}
            // The real action goes on after a file that it cannot parse.
            Err(StepError::Failed(why)) => step.warn(&why)?,
            Err(other) => return Err(other),
        }
    }
    Ok(String::new())
}

/// Returns the range of uv's versions that a file asks for.
fn in_file(file: &str, text: &str, reads_dependencies: bool) -> StepResult<Option<String>> {
    if file.ends_with(".tool-versions") {
        return Ok(only_version(text, "uv"));
    }
    if file.ends_with(".txt") {
        return Ok(text.lines().find_map(in_requirement));
    }
    let document = version::parse_toml(file, text)?;
    if file.ends_with("uv.lock") {
        let package = items(&document["package"]).find(|package| package["name"] == "uv");
        return Ok(package.and_then(|package| package["version"].as_str()).map(String::from));
    }
    let required = setting(&document, "required-version").map(String::from);
    let groups = [&document["project"]["optional-dependencies"], &document["dependency-groups"]];
    let groups = groups.into_iter().filter_map(Value::as_object).flat_map(|groups| groups.values());
    let requirements = [&document["project"]["dependencies"]].into_iter().chain(groups).flat_map(items);
    let depended_on = requirements.filter_map(Value::as_str).find_map(in_requirement);
    Ok(required.or(depended_on.filter(|_| reads_dependencies)))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns one of uv's settings from a parsed `uv.toml` or `pyproject.toml`.
fn setting<'d>(document: &'d Value, name: &str) -> Option<&'d str> {
    document[name].as_str().or(document["tool"]["uv"][name].as_str())
}

/// Returns the range of a requirement such as `uv==0.9.1 ; os_name == "posix"`. As in the real action, a space ends it.
fn in_requirement(line: &str) -> Option<String> {
    let range = line.split(';').next()?.split_whitespace().next()?.strip_prefix("uv")?;
    range.starts_with(['=', '<', '>', '~', '!']).then(|| range.trim_end_matches(',').into())
}

/// Returns the version of `tool` in a `.tool-versions`, unless that lists several, a path or a commit.
fn only_version(text: &str, tool: &str) -> Option<String> {
    match version::in_tool_versions(text, tool)[..] {
        [only] if only != "system" && !only.contains([':', '/']) => Some(only.into()),
        _ => None,
    }
}

fn requested_in_format_1(step: &ActionContext) -> StepResult<String> {
    let mut range = step.input("version").to_owned();
    let named = step.non_empty("version-file");
    for file in named.into_iter().chain(["uv.toml", "pyproject.toml"]) {
        if !range.is_empty() {
            break;
        }
        let path = within(step, file);
        let text = if named == Some(file) {
            step.read(&path)?
        } else {
            step.read_if_there(&path)?.unwrap_or_default()
        };
        range = match file.ends_with(".toml") {
            true => version::in_toml(&text, "required-version")
                .or(version::in_toml(&text, "tool.uv.required-version"))
                .unwrap_or_default(),
            false => version::in_plain_file(&text, "uv"),
        };
    }
    Ok(range)
}

/// Returns the value for `UV_PYTHON`, or an empty string if the step sets none.
fn requested_python(step: &ActionContext) -> StepResult<String> {
    let file = step.input("version-file");
    let reads_file = file.ends_with(".tool-versions")
        && !step.is_before((10, 0))
        && !step.settings.is_format_1
        && step.job.variable("UV_PYTHON").is_none();
    Ok(match step.input("python-version") {
        "" if reads_file => {
            let text = step.read_if_there(&within(step, file))?.unwrap_or_default();
            only_version(&text, "python").unwrap_or_default()
        }
        given => given.into(),
    })
}

/// Adds the Python for one of uv's requests, and returns the folder of its programs.
fn install_python(step: &mut ActionContext, request: &str) -> StepResult<String> {
    let range = if step.settings.is_format_1 { request.into() } else { python_range(request) };
    Ok(format!("{}/bin", setup_python::install(step, &range)?.0.path))
}

/// Rewrites a request such as `cpython@3.12` or `pypy@3.9` in the form that setup-python takes.
fn python_range(request: &str) -> String {
    let request = request.split("-linux").next().unwrap_or_default().replace("+freethreaded", "t");
    match ["cpython", "python"].iter().find_map(|name| request.strip_prefix(name)) {
        Some(range) => range.trim_start_matches(['@', '-']).into(),
        None => request.replace('@', "-"),
    }
}

/// Returns the version of the Python that uv would use, if one is installed.
fn find_python(step: &mut ActionContext, uv: &str, options: &[&str]) -> StepResult<Option<String>> {
    let answer = format!("{TEMP}/setup-uv-python");
    let folder = within(step, "");
    // A script does not see the variables that its own step has set.
    let venv = step.job.variable("VIRTUAL_ENV").unwrap_or_default();
    let script = r#"cd "$2"; export VIRTUAL_ENV=$4
        { "$("$1" python find "${@:5}" ${UV_PYTHON:+"$UV_PYTHON"})" -V; } >"$3" 2>/dev/null || true"#;
    step.run(script, &[&[uv, &folder, &answer, &venv], options].concat())?;
    let printed = step.read(&answer)?;
    step.run(r#"rm "$1""#, &[&answer])?;
    Ok(printed.split_whitespace().nth(1).map(String::from))
}

/// Returns what uv takes as its request for a Python: `UV_PYTHON`, else the nearest `.python-version`, else the
/// project's `requires-python`.
fn python_of_project(step: &ActionContext, has_project: bool) -> StepResult<Option<String>> {
    let mut pinned = None;
    let mut required = None;
    let mut is_outside_project = false;
    for folder in working_directory(step).ancestors() {
        let read = |name: &str| step.read_if_there(&folder.join(name).to_string_lossy());
        let manifest = read("pyproject.toml")?.filter(|_| has_project);
        let manifest = manifest.map(|text| version::parse_toml("pyproject.toml", &text).unwrap_or_default());
        // Above a project, uv reads only the file of the workspace that the project belongs to.
        let is_workspace =
            manifest.as_ref().is_some_and(|manifest| manifest["tool"]["uv"]["workspace"].is_object());
        if pinned.is_none() && (!is_outside_project || is_workspace) {
            pinned = version::lines(&read(".python-version")?.unwrap_or_default()).next().map(String::from);
        }
        if let Some(manifest) = manifest.filter(|_| !is_outside_project) {
            required = manifest["project"]["requires-python"].as_str().map(String::from);
            is_outside_project = true;
        }
    }
    Ok(step.job.variable("UV_PYTHON").or(pinned).or(required))
}

/// Creates a virtual environment for later steps. Without a `python`, the project's files choose one.
fn activate_environment(step: &mut ActionContext, uv: &str, mut python: Option<String>) -> StepResult {
    let is_format_1 = step.settings.is_format_1;
    if !is_format_1 && step.job.variable("UV_NO_MODIFY_PATH").is_some() {
        return Err(StepError::failed(
            "`activate-environment` changes PATH, which UV_NO_MODIFY_PATH forbids",
        ));
    }
    let has_project = !is_format_1 && !step.flag("no-project", false)?;
    let mut options = if has_project { vec![] } else { vec!["--no-project"] };
    if python.is_none()
        && let Some(request) = python_of_project(step, has_project)?
        && find_python(step, uv, &[&options[..], &["--system"]].concat())?.is_none()
    {
        python = Some(format!("{}/python", install_python(step, &request)?));
    }
    if let Some(python) = &python {
        options.extend(["--python", python]);
    }
    let venv = within(step, step.input_or("venv-path", ".venv"));
    let folder = within(step, "");
    // An older uv refuses `--clear`, but it ignores the variable.
    let script = match is_format_1 {
        true => r#""$1" venv "${@:3}""#,
        false => r#"cd "$2"; UV_VENV_CLEAR=1 "$1" venv "${@:3}""#,
    };
    step.run(script, &[&[uv, &folder, &venv], &options[..]].concat())?;
    step.add_path(&format!("{venv}/bin"))?;
    step.set_env("VIRTUAL_ENV", &venv)?;
    step.set_output("venv", &venv)
}

/// Returns the `cache-dir` of uv's own settings, unless `cache-local-path` overrides it.
fn configured_cache(step: &ActionContext) -> StepResult<Option<String>> {
    if step.settings.is_format_1 || !step.input("cache-local-path").is_empty() {
        return Ok(None);
    }
    for file in ["uv.toml", "pyproject.toml"] {
        let text = step.read_if_there(&within(step, file))?.unwrap_or_default();
        if let Some(folder) = setting(&version::parse_toml(file, &text).unwrap_or_default(), "cache-dir") {
            return Ok(Some(within(step, folder)));
        }
    }
    Ok(None)
}

/// Returns the patterns of the files whose hash ends the cache's key. They start at `working-directory`.
fn dependency_patterns(step: &ActionContext) -> String {
    let patterns = step.given("cache-dependency-glob").unwrap_or(DEPENDENCY_FILES);
    if step.settings.is_format_1 || step.input("working-directory").is_empty() {
        return patterns.into();
    }
    let resolve = |pattern: &str| match pattern.strip_prefix('!') {
        Some(excluded) => format!("!{}\n", within(step, excluded)),
        None => format!("{}\n", within(step, pattern)),
    };
    version::lines(patterns).map(resolve).collect()
}

fn use_cache(step: &mut ActionContext, uv: String) -> StepResult<Option<Post>> {
    let configured = configured_cache(step)?;
    let is_configured = configured.is_some();
    let folder = step.job.variable("UV_CACHE_DIR").or(configured).unwrap_or(format!("{TEMP}/setup-uv-cache"));
    if !is_configured {
        step.set_env("UV_CACHE_DIR", &folder)?;
    }
    let prefix =
        cache::key_for(step, "setup-uv").value("Python", &step.input("python-version").replace(',', "_"));
    let cache = ToolCache {
        prefix: prefix.text("-").value("cache-suffix", step.input("cache-suffix")).text("-"),
        falls_back: false,
        hash: step.job.hash_files(&dependency_patterns(step))?,
        paths: folder.clone(),
    };
    if !step.settings.is_format_1 {
        step.set_output("cache-key", &(cache.prefix.whole() + &cache.hash))?;
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_file_gives_its_version() {
        let groups = "[dependency-groups]\ndev = [{include-group = 'a'}, 'uvicorn>=1', 'uv==0.8.3']\n";
        for (file, text, expected) in [
            ("uv.toml", "required-version = '>=0.5'\n", Some(">=0.5")),
            ("pyproject.toml", groups, Some("==0.8.3")),
            ("pyproject.toml", &format!("{groups}[tool.uv]\nrequired-version = '0.9.0'\n"), Some("0.9.0")),
            ("pyproject.toml", &format!("{groups}[project]\ndependencies = ['uv<0.7']\n"), Some("<0.7")),
            (
                "pyproject.toml",
                "[project.optional-dependencies]\na = ['uv~=0.6.1; os_name == \"posix\"']\n",
                Some("~=0.6.1"),
            ),
            ("pyproject.toml", "[project]\ndependencies = ['uv', 'uvloop==1']\n", None),
            ("requirements.txt", "# uv==0.1\nsix==1\nuv==0.8.3 \\\n  --hash=sha256:0\n", Some("==0.8.3")),
            (
                "uv.lock",
                "version = 1\n[[package]]\nname = 'six'\nversion = '1'\n[[package]]\nname = 'uv'\nversion = '0.8.3'\n",
                Some("0.8.3"),
            ),
            (".tool-versions", "python 3.12\nuv v0.8.3 # why\n", Some("0.8.3")),
            (".tool-versions", "python 3.12\n", None),
            (".tool-versions", "uv ref:main\n", None),
        ] {
            for text in [text.into(), text.replace('\n', "\r\n")] {
                assert_eq!(in_file(file, &text, true).unwrap().as_deref(), expected, "{text}");
            }
        }
        assert_eq!(in_file("pyproject.toml", groups, false).unwrap(), None);
    }

    #[test]
    fn requests_for_python_become_ranges() {
        for (request, range) in [
            (">=3.9", ">=3.9"),
            ("python3.12", "3.12"),
            ("cpython@3.12", "3.12"),
            ("cpython-3.13.1+freethreaded-linux-x86_64-gnu", "3.13.1t"),
            ("pypy@3.9", "pypy-3.9"),
        ] {
            assert_eq!(python_range(request), range);
        }
    }
}
