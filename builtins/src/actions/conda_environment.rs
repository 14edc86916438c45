//! What setup-miniconda and setup-micromamba share: an environment from a file and from inputs.

use std::iter::repeat;
use std::path::Path;

use repro_core::{HOME, RequestSite, StepError, StepResult};
use repro_envs::{CondaSpec, EnvironmentFile, Prefix, Priority, Requirements};
use repro_model::normalised;
use serde_json::{Value, json};

use crate::ActionContext;

/// The conda environment that a step asks for.
#[derive(Default)]
pub struct EnvironmentRequest {
    pub file: EnvironmentFile,
    /// The environment file's path, relative to the workspace. It is empty if there is no file.
    pub path: String,
    pub text: String,
    /// The settings for `~/.condarc`, among them `channels` and `channel_priority`.
    pub condarc: serde_json::Map<String, Value>,
    origins: Vec<RequestSite>,
}

impl EnvironmentRequest {
    /// Reads the inputs `environment-file`, `condarc-file` and `condarc`.
    pub fn read(step: &ActionContext) -> StepResult<Self> {
        let mut request = Self::default();
        if let Some(path) = step.non_empty("environment-file").filter(|path| *path != "false") {
            request.path = path.into();
            request.text = step.read(path)?;
            request.file = EnvironmentFile::parse(path, &request.text)?;
            request.origins = request
                .file
                .packages
                .iter()
                .map(|package| (package.clone(), request.place_of(package)))
                .collect();
        }
        let condarc = match step.input("condarc-file") {
            "" => step.input("condarc").into(),
            path => step.read(path)?,
        };
        let settings = serde_yaml::from_str::<Option<_>>(&condarc)
            .map_err(|error| StepError::failed(format!("condarc: {error}")))?;
        request.condarc = settings.unwrap_or_default();
        Ok(request)
    }

    /// Returns the `PATH:LINE` of an entry in the environment file, or only the path if no line matches.
    fn place_of(&self, entry: &str) -> String {
        let line = self.text.lines().position(|line| {
            line.trim_start_matches([' ', '-', '"', '\'']).starts_with(entry.trim_start_matches('-'))
        });
        line.map_or(self.path.clone(), |line| format!("{}:{}", self.path, line + 1))
    }

    /// Adds a package that the step names, in place of the file's entry for it.
    pub fn add(&mut self, step: &ActionContext, package: String) {
        let is_other = |other: &str| CondaSpec::name_of(other) != CondaSpec::name_of(&package);
        self.file.packages.retain(|other| is_other(other));
        self.origins.retain(|(other, _)| is_other(other));
        self.origins.push(step.origin(&package));
        self.file.packages.push(package);
    }

    /// Returns the channels of `repro.toml` if it has any. Otherwise returns those of the file and of the condarc, or
    /// conda-forge if neither lists one.
    fn channels(&self, step: &ActionContext) -> Vec<String> {
        let configured = self
            .condarc
            .get("channels")
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        let listed = self
            .file
            .channels
            .iter()
            .map(String::as_str)
            .chain(configured)
            .filter(|name| *name != "nodefaults");
        let listed: Vec<String> =
            listed.map(String::from).collect::<indexmap::IndexSet<_>>().into_iter().collect();
        let declared = step.settings.channels.clone();
        declared.or((!listed.is_empty()).then_some(listed)).unwrap_or(vec!["conda-forge".into()])
    }

    /// Applies `replace` of `repro.toml`. A replacement uses the same installer as the entry that it replaces, unless
    /// it starts with `pip:`. Returns pip's lines, each with its place.
    fn replace(&mut self, step: &mut ActionContext) -> StepResult<Vec<RequestSite>> {
        let rules = &step.settings.replace;
        let conda = std::mem::take(&mut self.file.packages);
        let pip = std::mem::take(&mut self.file.pip);
        let mut for_pip = Vec::new();
        for (entry, is_for_pip) in
            conda.into_iter().zip(repeat(false)).chain(pip.into_iter().zip(repeat(true)))
        {
            let rule =
                rules.iter().rfind(|(name, _)| normalised(name) == normalised(CondaSpec::name_of(&entry)));
            let (taken, place) = match rule.map(|(_, other)| other) {
                None => (&entry, self.place_of(&entry)),
                Some(other) => {
                    self.origins.retain(|(text, _)| *text != entry);
                    if other.eq_ignore_ascii_case("skip") {
                        step.print(&format!("`{entry}` is left out, as repro.toml says"))?;
                        continue;
                    }
                    step.print(&format!("`{other}` stands in for `{entry}`, as repro.toml says"))?;
                    (other, "`replace` in repro.toml".into())
                }
            };
            if let Some(line) = taken.strip_prefix("pip:").or(is_for_pip.then_some(taken)) {
                for_pip.push((line.trim().into(), place));
            } else {
                self.file.packages.push(taken.clone());
                self.origins.extend(rule.map(|_| (taken.clone(), place)));
            }
        }
        Ok(for_pip)
    }

    /// Installs the environment at `prefix`, and writes `~/.condarc`.
    pub fn install(mut self, step: &mut ActionContext, prefix: &str) -> StepResult<Prefix> {
        let for_pip = self.replace(step)?;
        let folder = step.workspace().join(&self.path).parent().map(Path::to_owned).unwrap_or_default();
        let mut pip = Requirements::default();
        for (line, place) in &for_pip {
            pip.add(line, place, &folder, &|path| step.files().read(path, 8 << 20))?;
        }
        let lists = |name| self.file.packages.iter().any(|package| CondaSpec::name_of(package) == name);
        let is_format_1 = step.settings.is_format_1;
        let python_brings_pip =
            is_format_1 || self.condarc.get("add_pip_as_python_dependency") != Some(&json!(false));
        if (lists("python") && python_brings_pip || !for_pip.is_empty()) && !lists("pip") {
            self.file.packages.push("pip".into());
        }
        let channels = self.channels(step);
        let priority = match self.condarc.get("channel_priority").and_then(Value::as_str) {
            Some("strict") => Priority::Strict,
            Some("disabled") => Priority::Disabled,
            _ => Priority::Flexible,
        };
        let spec = CondaSpec {
            channels: if is_format_1 { channels.clone() } else { with_all_defaults(&channels) },
            priority,
            ..CondaSpec::users(prefix, self.file.packages)
        };
        let origins = [self.origins, pip.origins.clone()].concat();
        let takes_newest = step.settings.takes_newest;
        let installed = step.add_layers(&origins, |environment| {
            environment.takes_newest = takes_newest;
            let installed = environment.add_conda("environment", spec);
            let installed = installed.and_then(|prefix| {
                environment.add_pip(&prefix, &pip)?;
                Ok(prefix)
            });
            environment.takes_newest = false;
            installed
        })?;
        step.print(&format!("{} conda packages are at {prefix}", installed.layer.packages.len()))?;

        self.condarc.extend([("channels".into(), json!(channels)), ("always_yes".into(), json!(true))]);
        // JSON is YAML too.
        step.files().write(
            format!("{HOME}/.condarc").as_ref(),
            format!("{:#}\n", Value::Object(self.condarc)).as_bytes(),
        )?;
        if !self.file.variables.is_empty() {
            let variables: serde_json::Map<_, _> =
                self.file.variables.into_iter().map(|(name, value)| (name, json!(value))).collect();
            step.files().write(
                format!("{prefix}/conda-meta/state").as_ref(),
                json!({"env_vars": variables}).to_string().as_bytes(),
            )?;
        }
        if !pip.local.is_empty() {
            step.warn(&format!("these are installed by pip, and are not pinned: {}", pip.local.join(", ")))?;
            let script = r#"cd "$2"; PATH="$1/bin:$PATH" python -m pip install -r <(printf '%s\n' "${@:3}")"#;
            let folder = folder.to_string_lossy();
            step.run(
                script,
                &[prefix, &folder]
                    .into_iter()
                    .chain(pip.local.iter().map(String::as_str))
                    .collect::<Vec<_>>(),
            )?;
        }
        Ok(installed)
    }
}

/// Adds the channel `r` after `defaults`. To conda that name means both, but to our solver only Anaconda's `main`.
fn with_all_defaults(channels: &[String]) -> Vec<String> {
    let mut all = channels.to_vec();
    if let Some(position) = channels.iter().position(|name| name == "defaults")
        && !channels.iter().any(|name| name == "r")
    {
        all.insert(position + 1, "r".into());
    }
    all
}

/// Returns the folder of a named environment. A path is reduced to its last part, because layers must lie under `/opt`.
pub fn prefix(step: &mut ActionContext, root: &str, name: &str) -> StepResult<String> {
    let plain = name.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default();
    if plain.trim_matches('.').is_empty()
        || plain.contains(|letter: char| !letter.is_alphanumeric() && !"-_.+".contains(letter))
    {
        return Err(StepError::failed(format!("`{name}` cannot be the name of an environment")));
    }
    if plain != name {
        step.warn(&format!("an environment cannot be put at `{name}`, so it is named `{plain}`"))?;
    }
    Ok(format!("{root}/envs/{plain}"))
}

/// Makes login shells, such as `bash -l {0}`, run `script`.
pub fn add_to_profile(step: &mut ActionContext, script: &str) -> StepResult {
    let path = format!("{HOME}/.bash_profile");
    let before = step.read_if_there(&path)?.unwrap_or_default();
    Ok(step.files().write(path.as_ref(), format!("{before}\n{script}\n").as_bytes())?)
}
