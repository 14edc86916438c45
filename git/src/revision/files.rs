//! Reads single files of the project, as the commit under test has them.

use std::io::ErrorKind;
use std::path::Path;

use crate::{Project, Revision, Tested};

const MAX_PROJECT_FILE_BYTES: u64 = 64 << 20;

impl Project {
    /// Reads a file of the project, as the commit under test has it. Links cannot lead out of the project.
    pub fn file(&self, path: &Path, revision: &Revision) -> std::io::Result<Vec<u8>> {
        self.file_in(path, revision, &revision.tested)
    }

    /// Reads a file for a workflow whose event tests a commit of its own.
    pub fn file_in(&self, path: &Path, revision: &Revision, tested: &Tested) -> std::io::Result<Vec<u8>> {
        let plain = repro_core::plain_path(path).unwrap_or(path.into());
        match revision.commit_with(&plain, tested) {
            Some((repository, commit)) => {
                let path = plain.to_string_lossy();
                repository.file_at(commit, &path).map_err(|error| {
                    // A file that the commit has and git cannot read must not pass for one that is absent.
                    let is_absent = matches!(repository.has_path(commit, &path), Ok(false));
                    std::io::Error::new(
                        if is_absent { ErrorKind::NotFound } else { ErrorKind::Other },
                        error.to_string(),
                    )
                })
            }
            None => repro_sandbox::Files::under(&self.root)?.read(path, MAX_PROJECT_FILE_BYTES),
        }
    }
}
