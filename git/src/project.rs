//! The user's project: its folder, and the name that its runs are filed under.

use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_core::{Error, Result};

use crate::{Address, Repository};

pub const WORKFLOWS: &str = ".github/workflows";

#[derive(Clone)]
pub struct Project {
    pub root: PathBuf,
    /// The normalised URL of `origin`, or the folder's path if there is none.
    pub id: String,
    /// The repository, if `root` is the top of one.
    pub repository: Option<Repository>,
    pub origin: Option<Address>,
}

impl Project {
    /// Finds the nearest folder from `start` upward that has workflows, else the enclosing repository, else `start`.
    pub fn find(start: &Path) -> Result<Self> {
        let start = fs::canonicalize(start).map_err(|error| Error::input(error.to_string()))?;
        let nearest = |marker: &str| start.ancestors().find(|folder| folder.join(marker).exists());
        let root = nearest(WORKFLOWS).or_else(|| nearest(".git")).unwrap_or(&start).to_owned();
        let repository = Repository::at(&root);
        let origin = repository.as_ref().map(Repository::origin).transpose()?.flatten();
        let id = origin.as_ref().map_or_else(|| root.to_string_lossy().into_owned(), Address::normalised);
        Ok(Self { root, id, repository, origin })
    }

    /// Gives a project that has no origin the repository of the CI run that it is built in.
    pub fn within(mut self, repository: Option<Address>) -> Self {
        if let Some(address) = repository.filter(|_| self.origin.is_none()) {
            self.id = address.normalised();
            self.origin = Some(address);
        }
        self
    }

    /// Returns the id of the project that a user names, either by its origin's URL or by that id.
    pub fn id_of(name: &str) -> String {
        Address::parse(name).as_ref().map_or_else(|| name.into(), Address::normalised)
    }

    /// Returns `owner/name`, as in `github.repository`.
    pub fn full_name(&self) -> String {
        self.origin.as_ref().and_then(Address::full_name).unwrap_or_else(|| {
            let folder = self.root.file_name().map_or("project".into(), |name| name.to_string_lossy());
            // GitHub's names need no quoting, and workflows rely on that.
            let plain = |letter: char| letter.is_ascii_alphanumeric() || "._".contains(letter);
            format!("local/{}", folder.replace(|letter| !plain(letter), "-"))
        })
    }
}
