//! The `hashFiles` function, and what it has hashed in one job.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use indexmap::IndexSet;
use repro_core::{Glob, HOME, absent_as_none};
use repro_model::{Digest, Hasher};
use repro_sandbox::Files;

/// With more files than this behind a hash, a miss names the expression instead of the files.
const MAX_REMEMBERED: usize = 10_000;

#[derive(Default)]
pub struct Hashes {
    /// For each hash, the paths from the workspace, with the starts of their own digests.
    files: RefCell<HashMap<String, BTreeMap<String, String>>>,
    /// The arguments of calls that matched nothing.
    pub unmatched: RefCell<IndexSet<Vec<String>>>,
}

impl Hashes {
    /// The SHA-256 of the digests of the workspace's matching files, or nothing if none match.
    pub fn hash(&self, files: &Files, workspace: &Path, arguments: &[String]) -> Result<String, String> {
        let follow =
            arguments.first().is_some_and(|first| first.eq_ignore_ascii_case("--follow-symbolic-links"));
        let glob = Glob::new(&arguments[usize::from(follow)..].join("\n"), workspace, HOME.as_ref())?;
        let mut all = Hasher::default();
        let mut behind = BTreeMap::new();
        let mut add = |path: &Path, _| {
            if let Ok(within) = path.strip_prefix(workspace)
                && absent_as_none(files.metadata(path))?.is_some_and(|found| found.is_file())
            {
                let digest = Digest::of_reader(files.open(path)?)?.0;
                all.update(&digest.0);
                if behind.len() <= MAX_REMEMBERED {
                    behind.insert(within.display().to_string(), digest.hex()[..12].into());
                }
            }
            Ok(())
        };
        glob.walk(files, follow, &mut add).map_err(|error| error.to_string())?;
        if behind.is_empty() {
            self.unmatched.borrow_mut().insert(arguments.to_vec());
            return Ok(String::new());
        }
        let hash = all.finish().hex();
        if behind.len() <= MAX_REMEMBERED {
            self.files.borrow_mut().insert(hash.clone(), behind);
        }
        Ok(hash)
    }

    /// The files of each hash that `text` holds, by whatever way it came there.
    pub fn behind(&self, text: &str) -> BTreeMap<String, String> {
        let known = self.files.borrow();
        known.iter().filter(|(hash, _)| text.contains(*hash)).flat_map(|(_, files)| files.clone()).collect()
    }
}
