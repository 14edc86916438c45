//! The part of a step's key that is known only once it has run: the sources that it opened.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use repro_core::{StepError, StepResult};
use repro_model::{Digest, Facts};

use super::Inspector;
use super::key::{Key, MAX_BYTES, TooLarge, digest};
use crate::watch::Opened;

/// A larger file is no script, and is not searched for the names of variables.
const MAX_SCRIPT_BYTES: u64 = 1 << 20;

/// What a result depends on besides its [`Key`].
pub struct Observed {
    pub opened: Vec<String>,
    pub variables: Vec<String>,
}

/// Python only looks at the time of a module that has bytecode, so opening that stands for opening the module.
pub fn module_of(bytecode: &Path) -> Option<PathBuf> {
    let folder = bytecode.parent().filter(|folder| folder.ends_with("__pycache__"))?;
    let (module, _) = bytecode.file_name()?.to_str()?.split_once('.')?;
    Some(folder.with_file_name(format!("{module}.py")))
}

impl Inspector<'_, '_> {
    /// What the script that has just ended took from the project. A failure says why that cannot be a key.
    pub(super) fn observe(&self, key: &Key, Opened { files, gap }: Opened) -> StepResult<Observed> {
        if let Some(gap) = gap {
            return Err(StepError::failed(gap.to_string()));
        }
        // git answers from files' times, from other repositories and from `origin`, and none of that is opened here.
        if let Some(path) = files.iter().find(|path| path.iter().any(|name| name == ".git")) {
            return Err(StepError::failed(format!("it read the repository, at {}", self.shown(path))));
        }
        let files: BTreeSet<PathBuf> =
            files.into_iter().map(|path| module_of(&path).unwrap_or(path)).collect();
        let sandbox = self.machine.files();
        let named_in = |path: &PathBuf| {
            let text = sandbox.read(path, MAX_SCRIPT_BYTES).unwrap_or_default();
            let is_named = |name: &&String| memchr::memmem::find(&text, name.as_bytes()).is_some();
            key.fleeting.keys().filter(is_named).cloned().collect::<Vec<_>>()
        };
        let variables: BTreeSet<String> = files.par_iter().flat_map_iter(named_in).collect();
        let opened = files
            .into_iter()
            .filter(|path| key.unread.contains_key(path))
            .map(|path| path.into_os_string().into_string())
            .collect::<Result<_, _>>()
            .map_err(|_| StepError::failed("it opened a file whose name is not UTF-8"))?;
        Ok(Observed { opened, variables: variables.into_iter().collect() })
    }

    /// The whole key of a step that opens those files and reads those variables, as they are now.
    pub(super) fn whole_key(&self, key: &Key, opened: &[String], variables: &[String]) -> io::Result<Facts> {
        // A file that is no longer an unread source has changed the rest of the key.
        let paths: Vec<&Path> =
            opened.iter().map(Path::new).filter(|path| key.unread.contains_key(*path)).collect();
        if key.bytes + paths.iter().map(|path| key.unread[*path]).sum::<u64>() > MAX_BYTES {
            return Err(io::Error::other(TooLarge));
        }
        let sandbox = self.machine.files();
        let read = |path: &&Path| Ok(Digest::of_reader(sandbox.open(path)?)?.0);
        let contents: Vec<Digest> = paths.par_iter().map(read).collect::<io::Result<_>>()?;
        let mut facts = key.facts.clone();
        for (path, content) in paths.iter().zip(contents) {
            let fact = facts.entry(self.shown_among(path, paths.len())).or_default();
            *fact = digest(format!("{fact} {path:?} {content}"));
        }
        for name in variables {
            facts.insert(format!("the variable {name}"), key.fleeting.get(name).cloned().unwrap_or_default());
        }
        Ok(facts)
    }
}
