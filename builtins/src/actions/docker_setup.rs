//! `docker/login-action`, `docker/setup-buildx-action` and `docker/setup-qemu-action`.

use repro_core::StepResult;
use repro_envs::image::ARCHITECTURE;

use crate::{Action, ActionContext, Post, Role};

pub struct Login;
pub struct SetupBuildx;
pub struct SetupQemu;

impl Action for Login {
    fn inputs(&self) -> &'static [&'static str] {
        &["registry", "username", "password", "logout"]
    }

    fn role(&self) -> Role {
        Role::Images
    }

    /// The login stays with the host, and no file of the sandbox holds it.
    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let registry = step.input_or("registry", "docker.io");
        let username = step.input("username");
        let password = step.input("password");
        if username.is_empty() || password.is_empty() {
            // Secrets are usually unset on a developer's machine, and most jobs pull public images, so this only warns.
            step.warn(&format!(
                "there is no login for {registry}, because the username or the password is empty"
            ))?;
        } else {
            step.job.log_in(registry, (username.into(), password.into()));
            step.print(&format!("Later pulls from {registry} and pushes to it use this login"))?;
        }
        Ok(None)
    }
}

impl Action for SetupBuildx {
    fn inputs(&self) -> &'static [&'static str] {
        // These inputs choose and tune a daemon, which repro does not use.
        &[
            "version",
            "name",
            "driver",
            "driver-opts",
            "buildkitd-flags",
            "buildkitd-config",
            "buildkitd-config-inline",
            "config",
            "config-inline",
            "install",
            "use",
            "platforms",
            "cleanup",
            "cache-binary",
            "keep-state",
        ]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        step.print("repro builds images itself, and needs no builder")?;
        step.set_output("name", step.input_or("name", "repro"))?;
        step.set_output("driver", "repro")?;
        step.set_output("platforms", &format!("linux/{ARCHITECTURE}"))?;
        Ok(None)
    }
}

impl Action for SetupQemu {
    fn inputs(&self) -> &'static [&'static str] {
        &["image", "platforms", "cache-image"]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        step.print(&format!("Nothing is emulated: images are built for linux/{ARCHITECTURE} only"))?;
        step.set_output("platforms", &format!("linux/{ARCHITECTURE}"))?;
        Ok(None)
    }
}
