//! How a working tree differs from its commit.

use std::path::Path;

use repro_cache::Lease;
use repro_envs::LOCK_FILE;

use super::{Repository, project_files};
use crate::Result;

/// The lock does not count, since any build may add to it.
#[derive(Default)]
pub struct Edits {
    pub is_any: bool,
    pub untracked: Vec<String>,
}

impl Edits {
    pub fn of(project: &Path, lease: &Lease) -> Result<Self> {
        let Some(repository) = project.ancestors().find_map(Repository::at) else {
            let files = project_files(project, &lease.directory("listing")?)?;
            return Ok(Self {
                is_any: true,
                untracked: files.iter().map(|path| path.display().to_string()).collect(),
            });
        };
        let options = [
            "--porcelain",
            "-z",
            "--no-renames",
            "--untracked-files=all",
            "--",
            ".",
            &format!(":!{LOCK_FILE}"),
        ];
        let status = repository.git("status").args(options).current_dir(project).text()?;
        let untracked =
            status.split('\0').filter_map(|line| line.strip_prefix("?? ")).map(String::from).collect();
        Ok(Self { is_any: !status.is_empty(), untracked })
    }
}
