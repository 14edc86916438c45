//! Finds and reads a project's workflow files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use repro_core::{Error, Result, SourceFile, decode, read_text};
use repro_git::{Project, Revision, Tested, WORKFLOWS};
use repro_workflow::{Diagnostic, MAX_FILE_BYTES, Span, check_calls, parse};

/// A workflow that starts with this line was written by `repro ci init`, and is not planned itself.
pub const DRIVER_FIRST_LINE: &str = "# Written by `repro ci init`.";

/// Reads the `chosen` workflows from the working tree, or all but the drivers.
pub fn read_workflows(project: &Project, chosen: &[PathBuf]) -> Result<Vec<Arc<SourceFile>>> {
    ProjectFiles { project, revision: &Revision::default(), tested: &Tested::default() }.workflows(chosen)
}

/// The project's files as the commit under test has them. Most are read from the disk, which is quicker.
pub struct ProjectFiles<'a> {
    pub project: &'a Project,
    pub revision: &'a Revision,
    pub tested: &'a Tested,
}

impl ProjectFiles<'_> {
    /// Reads the `chosen` files, or else all of the project's workflows except the drivers.
    pub fn workflows(&self, chosen: &[PathBuf]) -> Result<Vec<Arc<SourceFile>>> {
        if !chosen.is_empty() {
            return chosen.iter().map(|path| self.chosen(path)).collect();
        }
        let is_yaml =
            |name: &String| [".yml", ".yaml"].iter().any(|suffix| name.to_lowercase().ends_with(suffix));
        let names: Vec<String> = self.names()?.into_iter().filter(is_yaml).collect();
        if names.is_empty() {
            let message =
                format!("there are no workflows in {}", self.project.root.join(WORKFLOWS).display());
            return Err(Error::with_hint(
                message,
                "start in the project, or name it with -C DIR or a file with -W FILE",
            ));
        }
        let paths = names.iter().map(|name| format!("{WORKFLOWS}/{name}"));
        let texts = paths.map(|path| (self.read(&path), path));
        let own =
            texts.filter(|(text, _)| !text.as_ref().is_ok_and(|text| text.starts_with(DRIVER_FIRST_LINE)));
        Ok(own.map(|(text, path)| self.load(path, text)).collect())
    }

    /// Reads a workflow again from the commit under test, if any workflow there differs from the user's.
    pub fn reread(&self, file: Arc<SourceFile>) -> Arc<SourceFile> {
        let differs = self.tested.changed_from_head.keys().any(|path| path.starts_with(WORKFLOWS));
        if !differs || !file.path.starts_with(WORKFLOWS) {
            return file;
        }
        self.load(file.path.clone(), self.read(&file.path))
    }

    fn names(&self) -> Result<BTreeSet<String>> {
        let mut names: BTreeSet<String> =
            match self.revision.repository.as_ref().filter(|_| self.revision.is_fixed) {
                Some(repository) => repository.names_in(&self.revision.sha, WORKFLOWS)?.into_iter().collect(),
                None => {
                    let entries =
                        fs::read_dir(self.project.root.join(WORKFLOWS)).into_iter().flatten().flatten();
                    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
                }
            };
        let unwatched = self.revision.unwatched.iter().map(|path| (path, &true));
        for (path, exists) in unwatched.chain(&self.tested.changed_from_head) {
            match path.file_name().filter(|_| path.parent() == Some(WORKFLOWS.as_ref())) {
                Some(name) if *exists => names.insert(name.to_string_lossy().into()),
                Some(name) => names.remove(&*name.to_string_lossy()),
                None => continue,
            };
        }
        Ok(names)
    }

    fn read(&self, path: &str) -> Result<String> {
        match self.revision.commit_with(path.as_ref(), self.tested) {
            Some((repository, commit)) => {
                decode(&*repository.file_at(commit, path)?, path.as_ref(), MAX_FILE_BYTES)
            }
            None => read_text(&self.project.root.join(path), MAX_FILE_BYTES),
        }
    }

    /// Reads a workflow that is given by a path from the current directory, or by its name in the project.
    fn chosen(&self, given: &Path) -> Result<Arc<SourceFile>> {
        let is_bare = given.components().count() == 1 && !given.exists();
        let path =
            if is_bare { self.project.root.join(WORKFLOWS).join(given) } else { std::path::absolute(given)? };
        let path = fs::canonicalize(&path).unwrap_or(path);
        let (name, text) = match path.strip_prefix(&self.project.root) {
            Ok(inside) => (inside, self.read(&inside.to_string_lossy())),
            Err(_) => (given, read_text(given, MAX_FILE_BYTES)),
        };
        let text = text.map_err(|error| Error::input(error.to_string()))?;
        Ok(self.load(name.to_string_lossy().into(), Ok(text)))
    }

    fn load(&self, path: String, text: Result<String>) -> Arc<SourceFile> {
        let mut file = match text {
            Ok(source) => SourceFile::parse(path, source),
            Err(error) => SourceFile {
                diagnostics: vec![Diagnostic::error(Span::default(), error.to_string())],
                ..SourceFile::new(path, String::new())
            },
        };
        let mut called = |uses: &str| {
            let path = uses
                .strip_prefix("./")
                .filter(|path| Path::new(path).parent() == Some(WORKFLOWS.as_ref()))?;
            parse(&self.read(path).ok()?).workflow
        };
        if let Some(workflow) = &file.workflow {
            file.diagnostics.extend(check_calls(workflow, &mut called));
        }
        if file.diagnostics.iter().any(Diagnostic::is_error) {
            file.workflow = None;
        }
        Arc::new(file)
    }
}
