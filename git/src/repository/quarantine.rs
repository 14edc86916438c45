//! A temporary folder of git objects, which holds the commits that `repro` makes on the user's behalf.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use fs_err as fs;
use repro_cache::Store;
use repro_core::Result;
use serde::{Deserialize, Serialize};

use crate::{Repository, loose};

/// A folder of objects that has the user's repositories as its alternates. Dropping it deletes the folder.
pub struct Quarantine {
    /// Returns the store's path. It is called only when needed, so work that makes no commit never opens the store.
    home: Box<dyn Fn() -> Result<PathBuf> + Send + Sync>,
    state: Mutex<State>,
    /// Maps the id of each edited commit to the folder with its loose objects.
    exported: Mutex<HashMap<String, PathBuf>>,
}

#[derive(Default)]
struct State {
    /// The folder, and the lock that keeps the store from deleting it.
    folder: Option<(PathBuf, fs::File)>,
    /// The object folders of the user's repositories.
    borrowed: Vec<PathBuf>,
    /// The commits with edits, with parents before their children.
    edited: Vec<EditedCommit>,
}

/// A commit with uncommitted edits in it.
///
/// Its placeholder has the same place in history, and only committed files. A history is fetched and stored once with
/// the placeholder, and each checkout puts the edited commit in its place.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EditedCommit {
    pub id: String,
    pub tree: String,
    pub parents: Vec<String>,
    pub placeholder: String,
    pub placeholder_tree: String,
}

/// What a commit is made of. Equal parts give equal commits, whoever makes them and when.
pub struct NewCommit<'a> {
    pub tree: &'a str,
    pub parents: &'a [String],
    pub time: i64,
    pub message: &'a str,
}

impl Quarantine {
    pub fn new(home: impl Fn() -> Result<PathBuf> + Send + Sync + 'static) -> Self {
        Self { home: Box::new(home), state: Mutex::default(), exported: Mutex::default() }
    }

    pub fn in_store(store: &Store) -> Self {
        let home = store.root().to_owned();
        Self::new(move || Ok(home.clone()))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the folder of objects, if it has been created yet.
    pub(crate) fn objects_if_made(&self) -> Option<PathBuf> {
        self.state().folder.as_ref().map(|(folder, _)| folder.join("objects"))
    }

    /// Returns the folder of objects, and creates it on the first call.
    pub(crate) fn objects(&self) -> Result<PathBuf> {
        let mut state = self.state();
        if let Some((folder, _)) = &state.folder {
            return Ok(folder.join("objects"));
        }
        let (folder, lock) = Store::open(&(self.home)()?)?.scratch()?;
        let objects = folder.join("objects");
        fs::create_dir_all(objects.join("info"))?;
        state.folder = Some((folder, lock));
        state.write_alternates()?;
        Ok(objects)
    }

    /// Creates an empty directory that lasts as long as the quarantine.
    pub(crate) fn directory(&self, purpose: &str) -> Result<PathBuf> {
        let path = self.objects()?.with_file_name(format!("{purpose}-{:016x}", unique_number()));
        fs::create_dir(&path)?;
        Ok(path)
    }

    /// Lets git read another folder of objects through this one.
    pub(crate) fn borrow(&self, objects: PathBuf) -> Result<()> {
        let mut state = self.state();
        if !state.borrowed.contains(&objects) {
            state.borrowed.push(objects);
            state.write_alternates()?;
        }
        Ok(())
    }

    pub(crate) fn borrowed(&self) -> Vec<PathBuf> {
        self.state().borrowed.clone()
    }

    pub(crate) fn commit(&self, NewCommit { tree, parents, time, message }: &NewCommit) -> Result<String> {
        let parents: String = parents.iter().map(|parent| format!("parent {parent}\n")).collect();
        let signature = format!("repro <repro@localhost> {time} +0000");
        let text = format!("tree {tree}\n{parents}author {signature}\ncommitter {signature}\n\n{message}\n");
        Ok(loose::write(&self.objects()?, "commit", text.len() as u64, text.as_bytes())?)
    }

    /// Makes a commit that has edits, and its placeholder. `committed_tree` is the tree without the edits.
    pub(crate) fn commit_edits(&self, new: &NewCommit, committed_tree: &str) -> Result<String> {
        let parents: Vec<String> = new.parents.iter().map(|parent| self.placeholder_of(parent)).collect();
        let placeholder =
            NewCommit { tree: committed_tree, parents: &parents, message: "Placeholder", ..*new };
        let edited = EditedCommit {
            id: self.commit(new)?,
            tree: new.tree.into(),
            parents: new.parents.into(),
            placeholder: self.commit(&placeholder)?,
            placeholder_tree: committed_tree.into(),
        };
        let id = edited.id.clone();
        self.add_edited(edited);
        Ok(id)
    }

    pub(crate) fn add_edited(&self, commit: EditedCommit) {
        let edited = &mut self.state().edited;
        if !edited.contains(&commit) {
            edited.push(commit);
        }
    }

    pub(crate) fn edited(&self) -> Vec<EditedCommit> {
        self.state().edited.clone()
    }

    /// Returns the id of a commit's placeholder, or the same id if the object has no edits.
    pub(crate) fn placeholder_of(&self, id: &str) -> String {
        let state = self.state();
        state.edited.iter().find(|edited| edited.id == id).map_or(id, |edited| &edited.placeholder).into()
    }

    /// Writes into the folder `objects` the objects that the commit has and its placeholder lacks.
    pub(crate) fn export(
        &self,
        repository: &Repository,
        commit: &EditedCommit,
        objects: &Path,
    ) -> Result<()> {
        let mut exported = self.exported.lock().unwrap_or_else(PoisonError::into_inner);
        if !exported.contains_key(&commit.id) {
            exported.insert(commit.id.clone(), self.unpack(repository, commit)?);
        }
        let folder = exported[&commit.id].clone();
        drop(exported);
        Ok(loose::copy_all(&folder, objects)?)
    }

    fn unpack(&self, repository: &Repository, commit: &EditedCommit) -> Result<PathBuf> {
        let changes = repository.changes(&commit.placeholder_tree, &commit.tree)?;
        let new = changes.iter().filter(|change| change.has_object()).map(|change| &change.object);
        let ids: String =
            [&commit.id, &commit.tree].into_iter().chain(new).map(|id| format!("{id}\n")).collect();
        let folder = self.directory("exported")?;
        let batch = folder.with_extension("batch");
        repository.git("cat-file").args(["--batch"]).input(ids.into()).write_to(fs::File::create(&batch)?)?;

        let mut reader = BufReader::new(fs::File::open(&batch)?);
        while let Some(header) = reader.by_ref().lines().next().transpose()? {
            let unreadable = || io::Error::other(format!("git cannot read an edited file: {header}"));
            let [_, kind, size] = header.split(' ').collect::<Vec<_>>()[..] else {
                return Err(unreadable().into());
            };
            loose::write(&folder, kind, size.parse().map_err(|_| unreadable())?, &mut reader)?;
            // A newline follows each object.
            reader.read_exact(&mut [0])?;
        }
        fs::remove_file(batch)?;
        Ok(folder)
    }
}

fn unique_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl State {
    fn write_alternates(&self) -> io::Result<()> {
        let Some((folder, _)) = &self.folder else { return Ok(()) };
        let lines: Vec<&[u8]> = self.borrowed.iter().map(|path| path.as_os_str().as_bytes()).collect();
        // Another cell's git may be reading the list, so it is replaced in one rename.
        let draft = folder.join("alternates");
        fs::write(&draft, lines.join(&b'\n'))?;
        fs::rename(draft, folder.join("objects/info/alternates"))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if let Some((folder, _)) = &self.folder {
            // If this fails, the store's next lease deletes what is left.
            repro_cache::remove_all(folder).ok();
        }
    }
}

impl std::fmt::Debug for Quarantine {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_tuple("Quarantine").field(&self.objects_if_made()).finish()
    }
}
