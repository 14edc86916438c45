//! `conda-incubator/setup-miniconda`, and its earlier home under `goanpeca/`.

use repro_core::{StepError, StepResult};
use repro_envs::{CONDA_ROOT, CondaSpec, EnvironmentFile};
use repro_workflow::Arch;
use serde_json::{Value, json};

use super::conda_environment::{self, EnvironmentRequest};
use super::version;
use crate::{Action, ActionContext, Post};

pub struct SetupMiniconda;

impl Action for SetupMiniconda {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "activate-environment",
            "add-pip-as-python-dependency",
            "architecture",
            "auto-activate",
            "auto-activate-base",
            "channel-priority",
            "channels",
            "conda-build-version",
            "conda-remove-defaults",
            "conda-version",
            "condarc-file",
            "environment-file",
            "mamba-version",
            "miniconda-version",
            "miniforge-variant",
            "miniforge-version",
            "python-version",
            "run-init",
            "use-mamba",
            // The lock decides what is new, and the rest concern only how conda downloads, solves and tidies.
            "auto-update-conda",
            "allow-softlinks",
            "clean-patched-environment-file",
            "conda-solver",
            "remove-profiles",
            "run-post",
            "show-channel-urls",
            "use-only-tar-bz2",
        ]
    }

    fn unsupported_inputs(&self) -> &'static [&'static str] {
        &["channel-alias"]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        step.refuse_unless("architecture", &[Arch::HOST.name(), "x86_64"])?;
        step.ignore_unless("miniconda-version", &["latest"])?;
        step.ignore_unless("miniforge-version", &["latest"])?;
        let mut request = EnvironmentRequest::read(step)?;
        configure(step, &mut request)?;
        let is_format_1 = step.settings.is_format_1;
        // Only releases before v2.1 let the file name the environment.
        let named_by_file = request.file.name.clone().filter(|_| is_format_1 || step.is_before((2, 1)));
        let name =
            step.given("activate-environment").map(String::from).or(named_by_file).unwrap_or("test".into());
        let python = step.input("python-version");
        let means_base = step.input("auto-activate-base") == "true";
        if name.is_empty() && !python.is_empty() && !means_base && !is_format_1 {
            return Err(StepError::failed("`python-version` needs a name in `activate-environment`"));
        }
        let skips_file = match name.as_str() {
            "" if !means_base => !step.is_before((2, 1)),
            "" | "base" => !step.is_before((3, 3)),
            _ => false,
        };
        if skips_file && !request.path.is_empty() && !is_format_1 {
            step.warn(
                "`environment-file` is not installed, as on GitHub: name an environment other than `base`",
            )?;
            request.file = EnvironmentFile { channels: request.file.channels, ..EnvironmentFile::default() };
        }
        if !python.is_empty() {
            request.add(step, CondaSpec::versioned("python", python));
        }
        if !request.path.is_empty() {
            step.set_output("environment-file", &step.workspace().join(&request.path).to_string_lossy())?;
            step.set_output("environment-file-content", &request.text)?;
            step.set_output("environment-file-was-patched", &(!python.is_empty()).to_string())?;
        }

        let mut root = root_spec(step)?;
        let in_base = ["", "base", "root"].contains(&name.as_str());
        let prefix =
            if in_base { CONDA_ROOT.into() } else { conda_environment::prefix(step, CONDA_ROOT, &name)? };
        if in_base {
            root.packages.retain(|own| {
                !request
                    .file
                    .packages
                    .iter()
                    .any(|other| CondaSpec::name_of(other) == CondaSpec::name_of(own))
            });
            request.file.packages.extend(root.packages);
        } else {
            version::install(step, "conda-root", root)?;
        }
        request.install(step, &prefix)?;
        step.set_env("CONDA", CONDA_ROOT)?;
        step.add_path(&format!("{CONDA_ROOT}/condabin"))?;
        if step.flag("run-init", true)? {
            let activates =
                !name.is_empty() || step.flag("auto-activate-base", step.flag("auto-activate", true)?)?;
            let activate = if activates { format!("conda activate {prefix}\n") } else { String::new() };
            // The real action also makes login shells exit at the first error. Interactive shells are exempt here.
            let script = format!(
                ". {CONDA_ROOT}/etc/profile.d/conda.sh\n{activate}[[ $- == *i* ]] || set -eo pipefail"
            );
            conda_environment::add_to_profile(step, &script)?;
        }
        Ok(None)
    }
}

/// Adds the step's inputs to the settings of `condarc-file`.
fn configure(step: &ActionContext, request: &mut EnvironmentRequest) -> StepResult {
    let is_format_1 = step.settings.is_format_1;
    let mut channels: Vec<&str> =
        step.input("channels").split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    let configured = request.condarc.get("channels").and_then(Value::as_array).cloned().unwrap_or_default();
    if !is_format_1 {
        let removes_defaults = step.flag("conda-remove-defaults", false)? || channels.contains(&"nodefaults");
        let configured = configured.iter().filter_map(Value::as_str);
        channels.extend(configured.filter(|name| !removes_defaults || *name != "defaults"));
    }
    if !channels.is_empty() || !is_format_1 {
        request.condarc.insert("channels".into(), json!(channels));
    }
    if let Some(priority) = step.non_empty("channel-priority") {
        let priority = match priority {
            "true" => "flexible",
            "false" if !is_format_1 => "disabled",
            other => other,
        };
        request.condarc.insert("channel_priority".into(), json!(priority));
    }
    if !is_format_1 && !step.flag("add-pip-as-python-dependency", true)? {
        request.condarc.insert("add_pip_as_python_dependency".into(), json!(false));
    }
    Ok(())
}

/// Returns the packages of conda's base environment.
fn root_spec(step: &ActionContext) -> StepResult<CondaSpec> {
    let mut root = CondaSpec::conda_root();
    if !step.input("conda-version").is_empty() {
        // An older conda needs an older Python, so the solver chooses.
        root.packages = vec![CondaSpec::versioned("conda", step.input("conda-version")), "pip".into()];
    }
    let is_miniforge = ["miniforge-variant", "miniforge-version", "mamba-version"]
        .iter()
        .any(|name| !step.input(name).is_empty());
    if is_miniforge || step.flag("use-mamba", false)? {
        root.packages.push(version::spec("mamba", step.input("mamba-version")));
    }
    if let Some(version) = step.non_empty("conda-build-version") {
        root.packages.push(CondaSpec::versioned("conda-build", version));
    }
    Ok(root)
}
