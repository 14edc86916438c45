//! Completes a job's spec with what `repro.toml` and the project's own actions say.

use std::path::Path;

use repro_builtins::ActionLocation;
use repro_containers::ImageSource;
use repro_core::{Result, plain_path};

use crate::config::ReadFile;
use crate::{Config, Definition, JobSpec, analysis};

/// Reads the definition of an action in a folder of the project.
pub fn own_action(folder: &str, read: ReadFile) -> Result<Option<Definition>> {
    Definition::read(folder, |name| {
        Ok(plain_path(&Path::new(folder).join(name)).and_then(|path| read(&path).ok()))
    })
}

impl JobSpec {
    /// The spec must have its `declared` and its container. `read` reads a file of the project.
    pub fn configure(&mut self, config: &Config, read: ReadFile) {
        self.stored_steps.clone_from(&config.steps);
        if let Some(container) = &self.container {
            let stand_in = ImageSource::stand_in(&config.images, &container.image).cloned();
            self.declared.start_from(stand_in.unwrap_or(ImageSource::Registry(container.image.clone())));
        }
        // Planning fetches nothing, so other repositories' actions are not looked into.
        let mut peek = |location: &ActionLocation| match location {
            ActionLocation::Remote { .. } => None,
            ActionLocation::Workspace(folder)
            | ActionLocation::Beside(folder)
            | ActionLocation::Replaced(folder) => own_action(folder, read).ok()?,
        };
        self.declared.spec = analysis::with_declarations(self, &mut peek);
    }
}
