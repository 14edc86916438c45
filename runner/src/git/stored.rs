//! Checks a working tree out by way of the store. Only what has changed since the last time is read or written.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::{Choice, Content, Entry, Meter, Node, Stamps};
use repro_model::Digest;
use repro_sandbox::Files;

use super::clone::Config;
use super::repository::State;
use super::upstream::Wanted;
use super::{Address, Cloner, Edits, ORIGIN_MOUNT, Submodules, Upstream, index};
use crate::caching::new_place;
use crate::{Error, Result};

impl Cloner<'_> {
    /// Returns a new folder with the checkout, and its tree. `None` leaves it to [`Cloner::clone`].
    pub fn through_store(
        &self,
        upstream: &Upstream,
        wanted: &Wanted,
        address: &Address,
        edits: &Edits,
        meter: &dyn Meter,
    ) -> Result<Option<(PathBuf, Digest)>> {
        let (Some(source), Some(repository), Some(known)) =
            (upstream.work_tree_for(wanted), upstream.repository(), &edits.tracked)
        else {
            return Ok(None);
        };
        let (lease, store, listed) = (self.lease, self.lease.store(), repository.list(source)?);
        let is_plain = |state: &State| {
            *state != State::Sparse
                && (self.submodules == Submodules::None || !matches!(state, State::Submodule(_)))
        };
        if !listed.iter().all(|entry| is_plain(&entry.state)) {
            return Ok(None);
        }
        let mut history = store
            .read_tree(self.stored_history(upstream, wanted)?)?
            .moved_into(".git".as_ref())?
            .entries()
            .to_vec();
        let batch = lease.batch()?;
        let (digest, size) = batch.add(Config::new(address, Some(ORIGIN_MOUNT), wanted).text().as_bytes())?;
        batch.commit(Content::Object(digest))?;
        history.retain(|entry| entry.path != Path::new(".git/config"));
        history.push(Entry {
            path: ".git/config".into(),
            mtime: None,
            node: Node::File { mode: 0o644, size, digest, crc: None },
        });

        let (modules, files): (Vec<_>, Vec<_>) =
            listed.iter().partition(|entry| matches!(entry.state, State::Submodule(_)));
        let [modules, files] = [modules, files]
            .map(|all| all.iter().map(|entry| entry.path.as_os_str()).collect::<HashSet<&OsStr>>());
        let mut folders = HashSet::new();
        for entry in &listed {
            entry.path.ancestors().skip(1).take_while(|above| folders.insert(above.as_os_str())).count();
        }
        let usage = format!("checkout {}", source.display());
        let stamps = lease.kept_directory("stamps", &usage)?.join("stamps");
        let mut capture = lease.capture(Stamps::load(&stamps), meter)?;
        capture.add(
            &new_place(&Files::under(source)?, "".as_ref(), true)?,
            "".as_ref(),
            &|path, is_directory| {
                let descend = is_directory && folders.contains(path.as_os_str());
                Choice {
                    keep: descend || if is_directory { &modules } else { &files }.contains(path.as_os_str()),
                    descend,
                }
            },
        )?;
        // `git status` has not seen what was written since.
        let mut doubtful = known.edited.clone();
        for entry in capture.entries() {
            doubtful.extend(
                entry.mtime.take().filter(|mtime| mtime.seconds >= known.since).map(|_| entry.path.clone()),
            );
            match &mut entry.node {
                Node::File { mode, .. } => *mode = if *mode & 0o100 == 0 { 0o644 } else { 0o755 },
                Node::Directory { mode, .. } => *mode = 0o755,
                _ => {}
            }
        }
        capture.entries().append(&mut history);
        let (captured, tree) = capture.finish_with_tree()?;
        (captured.hashed.files > 0).then(|| captured.stamps.keep(&stamps));

        let folder = lease.lay_out(&usage, (captured.tree, &tree), self.mtime, meter)?;
        let size_if_same = |path: &Path, object: &[u8]| {
            let (size, id) = match &tree.get(path)?.node {
                Node::File { size, .. } if !doubtful.contains(path) => return Some(*size),
                Node::File { size, digest, .. } => {
                    (*size, index::object_id(*size, store.open_object(*digest).ok()?))
                }
                Node::Link(target) => (
                    target.as_os_str().len() as u64,
                    index::object_id(target.as_os_str().len() as u64, target.as_os_str().as_encoded_bytes()),
                ),
                _ => return None,
            };
            id.is_ok_and(|id| id == object).then_some(size)
        };
        let mut bytes = fs::read(folder.join(".git/index"))?;
        index::date(&mut bytes, self.mtime.seconds as u32, size_if_same)
            .ok_or(Error::Machine("git wrote an index of an unknown format".into()))?;
        fs::write(folder.join(".git/index"), bytes)?;
        Ok(Some((folder, captured.tree)))
    }
}
