//! `actions/checkout`.

use std::path::{Path, PathBuf};

use repro_core::{HOME, StepError, StepResult};
use repro_model::{CheckoutOptions, Submodules};

use crate::{Action, ActionContext, CheckoutRequest, Post, Role};

pub struct Checkout;

impl Action for Checkout {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "repository",
            "ref",
            "token",
            "path",
            "clean",
            "fetch-depth",
            "fetch-tags",
            "submodules",
            "lfs",
            "sparse-checkout",
            "sparse-checkout-cone-mode",
            "github-server-url",
            // These change only what is downloaded or shown, or concern credentials, which are never kept.
            "filter",
            "show-progress",
            "set-safe-directory",
            "persist-credentials",
        ]
    }

    fn role(&self) -> Role {
        Role::Checkout
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let destination = destination(step.workspace(), step.input("path"))?;
        let own_server = step.job.github("server_url");
        let server = step.input_or("github-server-url", &own_server);
        // The run's own token goes only to the run's own server.
        let own_token = if server == own_server { step.job.github("token") } else { String::new() };
        let token = step.input_or("token", &own_token);
        let request = CheckoutRequest {
            repository: step.input_or("repository", &step.job.github("repository")).into(),
            server: server.into(),
            token: Some(token.to_owned()).filter(|token| !token.is_empty()),
            git_ref: step.input("ref").into(),
            options: options(step)?,
            is_clean: step.flag("clean", true)?,
            destination,
        };
        step.job.check_out(&request)?;
        Ok(None)
    }
}

fn options(step: &ActionContext) -> StepResult<CheckoutOptions> {
    let depth = step.input_or("fetch-depth", "1").parse();
    let sparse = step.input_lines("sparse-checkout");
    Ok(CheckoutOptions {
        depth: depth.map_err(|_| StepError::failed("`fetch-depth` must be a whole number"))?,
        tags: step.flag("fetch-tags", false)?,
        submodules: match step.input("submodules").to_lowercase().as_str() {
            "recursive" => Submodules::Recursive,
            _ if step.flag("submodules", false)? => Submodules::Direct,
            _ => Submodules::None,
        },
        lfs: step.flag("lfs", false)?,
        sparse: sparse.map(String::from).collect(),
        is_cone: step.flag("sparse-checkout-cone-mode", true)?,
    })
}

/// Returns the checkout's folder, relative to the home folder. It must lie within the workspace.
fn destination(workspace: &Path, path: &str) -> StepResult<PathBuf> {
    let resolved = repro_core::plain_path(&workspace.join(path)).unwrap_or_default();
    let inside = resolved.strip_prefix(HOME).ok().filter(|_| resolved.starts_with(workspace));
    inside
        .map(Into::into)
        .ok_or_else(|| StepError::failed(format!("the path `{path}` is not within the workspace")))
}
