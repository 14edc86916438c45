//! Whether a job can run on this machine, and whether GitHub would run it.

use repro_builtins::retired;
use repro_containers::JobContainer;
use repro_core::Result;
use repro_workflow::{Arch, Diagnostic, Origin, Value, check_labels, why_not_runnable};

use super::JobSpec;
use crate::LEFT_OUT;

/// Maps the start of a service's image name to the conda package that has the same server.
const SERVERS: [(&str, &str); 8] = [
    ("postgres", "postgresql"),
    ("mysql", "mysql-server"),
    ("mariadb", "mysql-server"),
    ("redis", "redis-server"),
    ("mongo", "mongodb"),
    ("rabbitmq", "rabbitmq-server"),
    ("minio", "minio-server"),
    ("nginx", "nginx"),
];

impl JobSpec {
    /// Returns the name and the image of each service.
    pub fn services(&self) -> Result<Vec<[String; 2]>> {
        let services = self.body()?.services.as_ref().map(|services| services.evaluate(&self.context));
        Ok(match services.transpose().map_err(|fault| self.error(fault))? {
            Some(Value::Object(each)) => each
                .iter()
                .filter_map(|(name, service)| Some([name.into(), JobContainer::image_of(service)?]))
                .collect(),
            _ => Vec::new(),
        })
    }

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
        if let Some((container, written)) = self.container.as_ref().zip(body.container.as_ref())
            && let Some(option) = container.unsupported.first()
        {
            let message =
                format!("the option `{option}` is not supported, and the job might end otherwise without it");
            return refuse(written.get("options").unwrap_or(written).span, self.masker()?.mask(&message));
        }
        let services = self.services()?;
        if let Some(([name, image], written)) = services.first().zip(body.services.as_ref()) {
            let program =
                image.rsplit('/').next().and_then(|last| last.split([':', '@']).next()).unwrap_or_default();
            let remedy = match SERVERS.iter().find(|(start, _)| program.starts_with(start)) {
                Some((_, package)) => format!("add `conda = [\"{package}\"]` under [[env]] in repro.toml"),
                None => "add its conda-forge package to `conda` under [[env]] in repro.toml".into(),
            };
            let error = Diagnostic::error(
                written.span,
                format!("`services` are not supported, and this job has `{name}` ({image})"),
            );
            return Err(self.error(error.hint(format!("{remedy}, and let a step start the server instead"))));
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
