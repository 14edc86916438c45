//! The user's project, and its workflow files.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use repro_workflow::{Diagnostic, MAX_FILE_BYTES, Span, Workflow, check_calls, parse};

use crate::git::{Address, Repository, Revision, Tested};
use crate::{Error, RealRun, Result};

pub(crate) const WORKFLOWS: &str = ".github/workflows";

const MAX_PROJECT_FILE_BYTES: u64 = 64 << 20;

pub struct Project {
    pub root: PathBuf,
    /// The normalised `origin` URL, else the path.
    pub id: String,
    /// The repository whose root this is.
    pub(crate) repository: Option<Repository>,
    pub(crate) origin: Option<Address>,
}

/// A workflow, an `action.yml` or `repro.toml`, with the text that complaints point into.
#[derive(Debug)]
pub struct WorkflowFile {
    /// Relative to the project, if the file lies within it.
    pub path: String,
    pub source: String,
    /// `None` if there are errors among the diagnostics.
    pub workflow: Option<Workflow>,
    pub diagnostics: Vec<Diagnostic>,
}

impl WorkflowFile {
    pub(crate) fn parse(path: String, source: String) -> Self {
        let parsed = parse(&source);
        Self { path, source, workflow: parsed.workflow, diagnostics: parsed.diagnostics }
    }

    /// `PATH:LINE`.
    pub(crate) fn place(&self, span: Span) -> String {
        format!("{}:{}", self.path, 1 + self.source[..span.start].matches('\n').count())
    }

    pub(crate) fn error(self: &Arc<Self>, diagnostic: Diagnostic) -> Error {
        Error::Workflow(self.clone(), diagnostic.into())
    }
}

impl Project {
    /// The nearest folder from `start` upward that has workflows, else the enclosing repository, else `start`.
    pub fn find(start: &Path) -> Result<Self> {
        let start = fs::canonicalize(start).map_err(|error| Error::input(error.to_string()))?;
        let nearest = |marker: &str| start.ancestors().find(|folder| folder.join(marker).exists());
        let root = nearest(WORKFLOWS).or_else(|| nearest(".git")).unwrap_or(&start).to_owned();
        let repository = Repository::at(&root);
        let origin = repository.as_ref().map(Repository::origin).transpose()?.flatten();
        let id = origin.as_ref().map_or_else(|| root.to_string_lossy().into_owned(), Address::normalised);
        Ok(Self { root, id, repository, origin })
    }

    /// A project without an origin goes by the repository of the run that it is built in.
    pub fn within(mut self, real: Option<&RealRun>) -> Self {
        if let Some(address) = real.and_then(RealRun::address).filter(|_| self.origin.is_none()) {
            (self.id, self.origin) = (address.normalised(), Some(address));
        }
        self
    }

    /// The id of the project that a user names by its origin's URL, or by that id.
    pub fn id_of(name: &str) -> String {
        Address::parse(name).as_ref().map_or_else(|| name.into(), Address::normalised)
    }

    /// `owner/name`, as in `github.repository`.
    pub(crate) fn full_name(&self) -> String {
        self.origin.as_ref().and_then(Address::full_name).unwrap_or_else(|| {
            let folder = self.root.file_name().map_or("project".into(), |name| name.to_string_lossy());
            // GitHub's names need no quoting, and workflows rely on that.
            let plain = |letter: char| letter.is_ascii_alphanumeric() || "._".contains(letter);
            format!("local/{}", folder.replace(|letter| !plain(letter), "-"))
        })
    }

    /// A file of the project, as the commit under test has it. No link leads out of the project.
    pub(crate) fn file(&self, path: &Path, revision: &Revision) -> std::io::Result<Vec<u8>> {
        self.file_in(path, revision, &revision.tested)
    }

    /// The same, for a workflow whose event has its own commit.
    pub(crate) fn file_in(
        &self,
        path: &Path,
        revision: &Revision,
        tested: &Tested,
    ) -> std::io::Result<Vec<u8>> {
        let plain = crate::actions::plain_path(path).unwrap_or(path.into());
        match revision.commit_with(&plain, tested) {
            Some((repository, commit)) => repository
                .file_at(commit, &plain.to_string_lossy())
                .map_err(|error| std::io::Error::new(std::io::ErrorKind::NotFound, error.to_string())),
            None => repro_sandbox::Files::under(&self.root)?.read(path, MAX_PROJECT_FILE_BYTES),
        }
    }

    /// The `chosen` files, else all of the project's but for drivers.
    pub(crate) fn workflows(
        &self,
        chosen: &[PathBuf],
        revision: &Revision,
    ) -> Result<Vec<Arc<WorkflowFile>>> {
        self.workflows_in(chosen, revision, &revision.tested)
    }

    /// The same workflow as `tested` has it, if any workflow there differs from the user's.
    pub(crate) fn reread(
        &self,
        file: Arc<WorkflowFile>,
        revision: &Revision,
        tested: &Tested,
    ) -> Arc<WorkflowFile> {
        let differs = tested.beyond_head.keys().any(|path| path.starts_with(WORKFLOWS));
        if !differs || !file.path.starts_with(WORKFLOWS) {
            return file;
        }
        let files = ProjectFiles { project: self, revision, tested };
        files.load(file.path.clone(), files.read(&file.path))
    }

    pub(crate) fn workflows_in(
        &self,
        chosen: &[PathBuf],
        revision: &Revision,
        tested: &Tested,
    ) -> Result<Vec<Arc<WorkflowFile>>> {
        let files = ProjectFiles { project: self, revision, tested };
        if !chosen.is_empty() {
            return chosen.iter().map(|path| files.chosen(path)).collect();
        }
        let is_yaml =
            |name: &String| [".yml", ".yaml"].iter().any(|suffix| name.to_lowercase().ends_with(suffix));
        let names: Vec<String> = files.names()?.into_iter().filter(is_yaml).collect();
        if names.is_empty() {
            let message = format!("there are no workflows in {}", self.root.join(WORKFLOWS).display());
            return Err(Error::with_hint(
                message,
                "start in the project, or name it with -C DIR or a file with -W FILE",
            ));
        }
        let paths = names.iter().map(|name| format!("{WORKFLOWS}/{name}"));
        let texts = paths.map(|path| (files.read(&path), path));
        let own = texts.filter(|(text, _)| !text.as_deref().is_ok_and(crate::driver::is_driver));
        Ok(own.map(|(text, path)| files.load(path, text)).collect())
    }
}

/// The project's files as the commit under test has them. Most are read from the disk, which is quicker.
struct ProjectFiles<'a> {
    project: &'a Project,
    revision: &'a Revision,
    tested: &'a Tested,
}

impl ProjectFiles<'_> {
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
        for (path, exists) in unwatched.chain(&self.tested.beyond_head) {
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

    /// A path from the current directory, or the name of one of the project's workflows.
    fn chosen(&self, given: &Path) -> Result<Arc<WorkflowFile>> {
        let is_bare = given.components().count() == 1 && !given.exists();
        let path =
            if is_bare { self.project.root.join(WORKFLOWS).join(given) } else { std::path::absolute(given)? };
        let path = fs::canonicalize(&path).unwrap_or(path);
        let (name, text) = match path.strip_prefix(&self.project.root) {
            Ok(inside) => (inside, self.read(&inside.to_string_lossy())),
            Err(_) => (given, read_text(given, MAX_FILE_BYTES)),
        };
        Ok(self
            .load(name.to_string_lossy().into(), Ok(text.map_err(|error| Error::input(error.to_string()))?)))
    }

    fn load(&self, path: String, text: Result<String>) -> Arc<WorkflowFile> {
        let (source, workflow, mut diagnostics) = match text {
            Ok(source) => {
                let parsed = parse(&source);
                (source, parsed.workflow, parsed.diagnostics)
            }
            Err(error) => (String::new(), None, vec![Diagnostic::error(Span::default(), error.to_string())]),
        };
        let mut called = |uses: &str| {
            let path = uses
                .strip_prefix("./")
                .filter(|path| Path::new(path).parent() == Some(WORKFLOWS.as_ref()))?;
            parse(&self.read(path).ok()?).workflow
        };
        diagnostics.extend(workflow.iter().flat_map(|workflow| check_calls(workflow, &mut called)));
        let workflow = workflow.filter(|_| !diagnostics.iter().any(Diagnostic::is_error));
        Arc::new(WorkflowFile { path, source, workflow, diagnostics })
    }
}

/// Reads a file that the user wrote, without its byte order mark.
pub(crate) fn read_text(path: &Path, limit: usize) -> Result<String> {
    decode(fs::File::open(path).map_err(|error| Error::input(error.to_string()))?, path, limit)
}

pub(crate) fn decode(reader: impl Read, path: &Path, limit: usize) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(|error| Error::input(error.to_string()))?;
    if bytes.len() > limit {
        return Err(Error::input(format!("{} is larger than {} MiB", path.display(), limit >> 20)));
    }
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line = 1 + memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count();
        Error::input(format!(
            "line {line} of {} is not UTF-8: save the file in that encoding",
            path.display()
        ))
    })?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
