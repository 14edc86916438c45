//! The `hashFiles` function.

use std::path::Path;

use repro_model::{Digest, Hasher};
use repro_sandbox::Files;

use crate::github::HOME;
use crate::glob::{Glob, absent_as_none};

/// The SHA-256 of the digests of the workspace's matching files, or nothing if none match.
pub fn hash_files(files: &Files, workspace: &Path, arguments: &[String]) -> Result<String, String> {
    let follow = arguments.first().is_some_and(|first| first.eq_ignore_ascii_case("--follow-symbolic-links"));
    let glob = Glob::new(&arguments[usize::from(follow)..].join("\n"), workspace, HOME.as_ref())?;
    let mut all: Option<Hasher> = None;
    let mut add = |path: &Path, _| {
        if path.starts_with(workspace)
            && absent_as_none(files.metadata(path))?.is_some_and(|found| found.is_file())
        {
            all.get_or_insert_default().update(&Digest::of_reader(files.open(path)?)?.0.0);
        }
        Ok(())
    };
    glob.walk(files, follow, &mut add).map_err(|error| error.to_string())?;
    Ok(all.map(|all| all.finish().hex()).unwrap_or_default())
}
