//! `Jimver/cuda-toolkit`. The toolkit decides the base, so it is installed before the first step.

use repro_core::{StepError, StepResult};
use repro_envs::{CudaVersion, Spec, packages_of_part};

use crate::{Action, ActionContext, ActionInputs, Post};

const DEFAULT: &str = "13.2.0";

pub struct CudaToolkit;

impl Action for CudaToolkit {
    fn inputs(&self) -> &'static [&'static str] {
        // The last five say only how NVIDIA's installer is fetched and run.
        &[
            "cuda",
            "sub-packages",
            "non-cuda-sub-packages",
            "method",
            "linux-local-args",
            "use-github-cache",
            "use-local-cache",
            "log-file-suffix",
        ]
    }

    fn declare(&self, inputs: &ActionInputs, spec: &mut Spec) {
        spec.cuda = spec.cuda.or(CudaVersion::parse(inputs.get("cuda").unwrap_or(DEFAULT)));
        // The step itself reports a list that is malformed.
        spec.cuda_parts.extend(parts(inputs).unwrap_or_default());
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let wanted = step.input_or("cuda", DEFAULT);
        let version = CudaVersion::parse(wanted)
            .ok_or_else(|| StepError::failed(format!("`{wanted}` is not a CUDA version")))?;
        let home = format!("/usr/local/cuda-{version}");
        let installed = step.settings.cuda.clone().unwrap_or_default();
        // `cuda-path` puts another version there.
        let is_at_home = step.files().metadata(format!("{home}/bin/nvcc").as_ref()).is_ok();
        if !version.admits(&installed) && !is_at_home {
            return Err(StepError::Fatal(repro_core::Error::from(repro_envs::Error::Unavailable(format!(
                "this step asks for CUDA {version}, which the cell did not start with. In repro.toml, set `cuda` to it, \
                 or let another version stand in for it with `cuda-path = \"{home}\"`"
            )))));
        }
        for part in parts(step.inputs)?.iter().filter(|part| packages_of_part(part).is_none()) {
            step.warn(&format!("repro's toolkit does not have `{part}`"))?;
        }
        let home = if is_at_home { home } else { format!("/usr/local/cuda-{installed}") };
        step.print(&format!("CUDA {installed} is at {home}"))?;
        step.set_env("CUDA_PATH", &home)?;
        step.set_env(&format!("CUDA_PATH_V{}", version.to_string().replace('.', "_")), &home)?;
        step.set_output("CUDA_PATH", &home)?;
        step.set_output("cuda", wanted)?;
        Ok(None)
    }
}

/// Names the packages of NVIDIA's that the step asks for. Without any, it asks for all.
fn parts(inputs: &ActionInputs) -> StepResult<Vec<String>> {
    let mut all = Vec::new();
    for (input, start) in [("sub-packages", "cuda-"), ("non-cuda-sub-packages", "")] {
        let names: Vec<String> =
            serde_json::from_str(inputs.get(input).filter(|given| !given.is_empty()).unwrap_or("[]"))
                .map_err(|_| StepError::failed(format!("`{input}` must be a JSON list of names")))?;
        all.extend(names.iter().map(|name| format!("{start}{}", name.replace('_', "-"))));
    }
    Ok(all)
}
