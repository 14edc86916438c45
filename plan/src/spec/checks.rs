//! Whether a job can run on this machine, and whether GitHub would run it.

use repro_builtins::retired;
use repro_core::{Error, Host, Result};
use repro_workflow::{Arch, Diagnostic, Origin, check_labels, why_not_runnable};

use super::JobSpec;
use crate::LEFT_OUT;

/// Fails if the user grants something that a job with a seed must not have. Its keys and nonces are known to anyone
/// who has its record.
pub fn check_seed(host: &Host) -> Result<()> {
    let grants = [
        ("secrets", !host.secrets.names().is_empty()),
        ("--allow-writes", host.network.allow_writes),
        ("--network host", host.network.uses_host_network),
    ];
    match grants.into_iter().find(|(_, is_given)| *is_given) {
        Some((grant, _)) => Err(Error::with_hint(
            format!("a seed cannot be combined with {grant}, since it makes every random key predictable"),
            "leave that out, or use `repro build`, which has real randomness",
        )),
        None => Ok(()),
    }
}

impl JobSpec {
    /// Fails if the cell needs another machine, or something that is not supported.
    pub fn check_runnable(&self) -> Result<()> {
        let body = self.body()?;
        let cell = &self.cell;
        let refuse = |span, message: String| Err(self.error(Diagnostic::error(span, message)));
        if cell.origin == Origin::AwaitsNeeds {
            return refuse(
                self.job().id.span,
                "this job's matrix is known only after its `needs` have run".into(),
            );
        }
        if cell.runs_on.is_empty() {
            let advice = if body.runs_on.reads("inputs") { ": pass its input with --input" } else { "" };
            return refuse(body.runs_on.span, format!("`runs-on` is empty for {}{advice}", cell.id));
        }
        if let Some(reason) = why_not_runnable(&cell.runs_on, Arch::HOST) {
            return refuse(body.runs_on.span, format!("{} {reason}", cell.id));
        }
        if self.declared.is_native {
            return refuse(self.job().id.span, format!("{} {}", cell.id, LEFT_OUT));
        }
        let of_container =
            self.container.iter().map(|container| (&container.unsupported, body.container.as_ref()));
        let written = |id: &str| body.services.as_ref().map(|all| all.get(id).unwrap_or(all));
        for (unsupported, written) in of_container
            .chain(self.services.iter().map(|service| (&service.unsupported, written(&service.id))))
        {
            if let Some((option, written)) = unsupported.first().zip(written) {
                let message = format!(
                    "the option `{option}` is not supported, and the job might end otherwise without it"
                );
                return refuse(written.get("options").unwrap_or(written).span, self.masker()?.mask(&message));
            }
        }
        Ok(())
    }

    /// Warns of what runs here but would not on GitHub: the runner's label, and retired actions.
    pub fn refused_by_github(&self) -> Result<Vec<Diagnostic>> {
        let body = self.body()?;
        let label = check_labels(&self.cell.runs_on, body.runs_on.span);
        Ok(label.into_iter().chain(retired(&body.steps, &self.file)).collect())
    }
}
