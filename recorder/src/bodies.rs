//! Holds the bodies of responses: those in the store, and new ones that wait for the end of the run.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufWriter, Read, Write};
use std::path::PathBuf;
use std::sync::Mutex;

use fs_err::File;
use repro_cache::{Content, Entry, Lease, Named, Node, Object, Result, Screen, Tree};
use repro_model::{Digest, Hasher};
use tempfile::NamedTempFile;

use crate::locked;

/// Limits a document that is read into memory, such as one project's page of an index.
const MAX_DOCUMENT_BYTES: u64 = 256 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blob {
    pub digest: Digest,
    pub size: u64,
}

pub struct Bodies<'a> {
    pub lease: &'a Lease<'a>,
    /// Holds the new bodies, each named by its digest.
    folder: PathBuf,
    /// Holds the names that these bodies will get in the store.
    names: Mutex<HashMap<String, Blob>>,
    /// The only stored bodies that a digest alone may lead to, if there is such a limit.
    reachable: Option<HashSet<Digest>>,
}

/// A body that is being written.
pub struct BodyWriter<'a> {
    folder: &'a std::path::Path,
    file: BufWriter<NamedTempFile>,
    hasher: Hasher,
    size: u64,
}

impl<'a> Bodies<'a> {
    pub fn new(lease: &'a Lease<'a>, reachable: Option<HashSet<Digest>>) -> Result<Self> {
        Ok(Self { lease, folder: lease.directory("bodies")?, names: Mutex::default(), reachable })
    }

    pub fn draft(&self) -> io::Result<BodyWriter<'_>> {
        let file = BufWriter::with_capacity(64 << 10, NamedTempFile::new_in(&self.folder)?);
        Ok(BodyWriter { folder: &self.folder, file, hasher: Hasher::default(), size: 0 })
    }

    pub fn scratch(&self) -> io::Result<std::fs::File> {
        tempfile::tempfile_in(&self.folder)
    }

    pub fn add(&self, bytes: &[u8]) -> io::Result<Blob> {
        let mut draft = self.draft()?;
        draft.write_all(bytes)?;
        draft.finish()
    }

    pub fn open(&self, digest: Digest) -> Result<Object<'a>> {
        File::open(self.folder.join(digest.hex()))
            .map(Into::into)
            .or_else(|_| self.lease.store().open_object(digest))
    }

    pub fn read(&self, blob: Blob) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(blob.digest)?.take(MAX_DOCUMENT_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Looks for a body among the new ones, in the store, and on the store's server.
    pub fn find(&self, digest: Digest) -> Result<Option<Blob>> {
        let is_reachable = self.reachable.as_ref().is_none_or(|all| all.contains(&digest));
        if is_reachable || self.folder.join(digest.hex()).exists() { self.obtain(digest) } else { Ok(None) }
    }

    fn obtain(&self, digest: Digest) -> Result<Option<Blob>> {
        let content = Content::Object(digest);
        if self.folder.join(digest.hex()).exists() {
            self.lease.hold(content)?;
        } else {
            self.lease.obtain(&[content], &())?;
        }
        let new = self.folder.join(digest.hex()).metadata().ok().map(|file| file.len());
        Ok(new.or_else(|| self.lease.store().size_of(digest)).map(|size| Blob { digest, size }))
    }

    pub fn named(&self, name: &str) -> Result<Option<Blob>> {
        if let Some(own) = locked(&self.names).get(name) {
            return Ok(Some(*own));
        }
        let shared = || self.lease.find_shared(name, jiff::Timestamp::MIN);
        let Some(Named { content, .. }) =
            self.lease.find(name)?.map_or_else(shared, |named| Ok(Some(named)))?
        else {
            return Ok(None);
        };
        self.lease.offer(name, content);
        self.obtain(content.digest())
    }

    pub fn name(&self, name: String, blob: Blob) {
        locked(&self.names).insert(name, blob);
    }

    /// Screens a new body. One that is already in the store was screened on its way in.
    pub fn holds_secret(&self, digest: Digest, screen: &Screen) -> bool {
        File::open(self.folder.join(digest.hex())).is_ok_and(|file| screen.finds_in(file).unwrap_or(true))
    }

    /// Stores these bodies as one tree, and the named ones that hold no secret.
    pub fn publish(
        &self,
        recorded: &std::collections::BTreeSet<Blob>,
        screen: &Screen,
    ) -> Result<Option<Digest>> {
        let mut names = std::mem::take(&mut *locked(&self.names));
        names.retain(|_, blob| recorded.contains(blob) || !self.holds_secret(blob.digest, screen));
        if recorded.is_empty() && names.is_empty() {
            return Ok(None);
        }
        let batch = self.lease.batch()?;
        for Blob { digest, size } in recorded.iter().chain(names.values()) {
            let path = self.folder.join(digest.hex());
            if path.exists() {
                batch.adopt_known(&path, *digest, *size)?;
            }
        }
        let tree = batch.add_tree(&tree_of_bodies(recorded.iter().map(|blob| (blob.digest, blob.size)))?)?;
        batch.commit(Content::Tree(tree))?;
        for (name, blob) in names {
            if self.lease.hold(Content::Object(blob.digest))? {
                self.lease.set_name(&name, Content::Object(blob.digest))?;
                self.lease.offer(&name, Content::Object(blob.digest));
            }
        }
        Ok(Some(tree))
    }
}

/// Builds the tree that keeps bodies with these digests and sizes in the store.
pub fn tree_of_bodies(bodies: impl Iterator<Item = (Digest, u64)>) -> Result<Tree> {
    let entry = |(digest, size): (Digest, u64)| {
        Entry::new(digest.hex(), Node::File { mode: 0o644, size, digest, crc: None })
    };
    Tree::new(std::collections::BTreeSet::from_iter(bodies).into_iter().map(entry).collect())
}

impl BodyWriter<'_> {
    pub fn finish(self) -> io::Result<Blob> {
        let digest = self.hasher.finish();
        self.file.into_inner()?.persist(self.folder.join(digest.hex()))?;
        Ok(Blob { digest, size: self.size })
    }
}

impl Write for BodyWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes)?;
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(test)]
mod tests {
    use repro_cache::Store;

    use super::*;

    #[test]
    fn under_a_limit_a_digest_leads_only_to_listed_and_new_bodies() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let lease = &store.lease().unwrap();
        let own = Bodies::new(lease, None).unwrap();
        let [private, taped] = ["private", "taped"].map(|text| own.add(text.as_bytes()).unwrap());
        own.publish(&[private, taped].into(), &Screen::default()).unwrap();

        assert_eq!(Bodies::new(lease, None).unwrap().find(private.digest).unwrap(), Some(private));
        let foreign = Bodies::new(lease, Some([taped.digest].into())).unwrap();
        assert_eq!(foreign.find(private.digest).unwrap(), None);
        assert_eq!(foreign.find(taped.digest).unwrap(), Some(taped));
        let new = foreign.add(b"new").unwrap();
        assert_eq!(foreign.find(new.digest).unwrap(), Some(new));
    }
}
