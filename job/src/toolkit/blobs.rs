//! Archives on their way to and from an action. Uploads follow Azure's block blobs.

use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;

use fs_err::File;
use repro_builtins::Withheld;
use repro_cache::Lease;
use repro_core::{StepError, StepResult};
use repro_model::Digest;
use repro_recorder::{LOCAL_HOST, LocalRequest, LocalResponse};

use super::{MAX_REQUEST_BYTES, tarball, zipped};
use crate::context::JobContext;

#[derive(Clone)]
pub enum BlobKind {
    /// A cache entry that is being uploaded. With `is_tarball`, the client will unpack the archive, so it may get it
    /// back compressed differently.
    NewEntry { key: String, version: String, is_tarball: bool },
    /// An artifact that is being uploaded.
    NewArtifact { name: String, is_zip: bool, days: i64 },
    /// A stored cache entry that an action may download.
    Entry(Digest),
    /// A stored artifact that an action may download.
    Artifact(Digest, Withheld),
    /// An upload that has ended.
    Nothing,
}

pub struct Blob {
    pub kind: BlobKind,
    /// The archive's file. The uploaded blocks lie beside it.
    path: PathBuf,
    /// Maps each block's id to the number that is its file's extension.
    blocks: HashMap<String, usize>,
}

pub fn address(number: usize) -> String {
    format!("http://{LOCAL_HOST}/blobs/{number}")
}

impl Blob {
    pub fn write_at(&self, offset: u64, mut body: &std::fs::File) -> io::Result<()> {
        let mut file =
            fs_err::OpenOptions::new().create(true).write(true).truncate(false).open(&self.path)?;
        file.seek(SeekFrom::Start(offset))?;
        io::copy(&mut body, &mut file)?;
        Ok(())
    }

    /// Handles a `PUT` of one block, of the list that joins the blocks, or of the whole archive.
    pub fn put(&mut self, call: &LocalRequest) -> StepResult<LocalResponse> {
        if !matches!(self.kind, BlobKind::NewEntry { .. } | BlobKind::NewArtifact { .. }) {
            return Err(StepError::failed("an action wrote to an upload that has ended"));
        }
        let query: HashMap<_, _> = call.url().query_pairs().collect();
        let block = |number: usize| self.path.with_extension(number.to_string());
        match (query.get("comp").map(AsRef::as_ref), query.get("blockid")) {
            (Some("block"), Some(id)) => {
                let next = self.blocks.len();
                let number = *self.blocks.entry(id.to_string()).or_insert(next);
                io::copy(&mut &call.body, &mut File::create(block(number))?)?;
            }
            (Some("blocklist"), _) => {
                let list = io::read_to_string((&call.body).take(MAX_REQUEST_BYTES))?;
                let mut whole = File::create(&self.path)?;
                // The list is flat, and its ids are base64, so they are all the text between its tags.
                for id in list
                    .split('<')
                    .filter_map(|part| Some(part.split_once('>')?.1.trim()))
                    .filter(|id| !id.is_empty())
                {
                    let number = self
                        .blocks
                        .get(id)
                        .ok_or_else(|| StepError::failed(format!("an upload lacks its block {id}")))?;
                    io::copy(&mut File::open(block(*number))?, &mut whole)?;
                }
            }
            _ => {
                io::copy(&mut &call.body, &mut File::create(&self.path)?)?;
            }
        }
        Ok(LocalResponse::Empty(201))
    }

    /// Ends an upload and returns its file. Fails if `size` is given and the file has another length.
    pub fn take(&mut self, size: &str) -> StepResult<std::fs::File> {
        self.kind = BlobKind::Nothing;
        let file = File::open(&self.path)
            .map_err(|_| StepError::failed("an action ended an upload that it had not made"))?;
        // The open file outlives its folder, so the blocks free their space at once.
        if let Some(folder) = self.path.parent() {
            repro_cache::remove_all(folder)?;
        }
        match file.metadata()?.len() {
            found if size.is_empty() || size == found.to_string() => Ok(file.into_parts().0),
            found => Err(StepError::failed(format!("an upload has {found} bytes, and should have {size}"))),
        }
    }
}

/// The blobs of one job. A blob's number is its position, counted from 1.
#[derive(Default)]
pub struct Blobs(Vec<Blob>);

impl Blobs {
    /// Adds a blob, and returns its number.
    pub fn add(&mut self, kind: BlobKind, lease: &Lease) -> StepResult<usize> {
        let path = lease.directory("blob")?.join("blob");
        self.0.push(Blob { kind, path, blocks: HashMap::new() });
        Ok(self.0.len())
    }

    pub fn get(&mut self, number: &str) -> StepResult<&mut Blob> {
        let found = number.parse::<usize>().ok().and_then(|number| self.0.get_mut(number.checked_sub(1)?));
        found.ok_or_else(|| {
            StepError::failed(format!("an action named the upload or download {number}, which there is not"))
        })
    }

    /// Returns the number of the latest blob that `fits` accepts, or 0 if there is none.
    pub fn latest(&self, fits: impl Fn(&BlobKind) -> bool) -> String {
        self.0.iter().rposition(|blob| fits(&blob.kind)).map_or(0, |position| position + 1).to_string()
    }

    /// Serves a blob, and packs its archive at the first request. A cache entry that proves damaged is dropped.
    pub fn download(&mut self, number: &str, job: JobContext) -> StepResult<LocalResponse> {
        let store = job.lease.store();
        let Blob { kind, path, .. } = self.get(number)?;
        let (tree, media_type) = match kind {
            BlobKind::Entry(tree) => (*tree, "application/octet-stream"),
            BlobKind::Artifact(tree, _) => (*tree, "application/zip"),
            _ => return Ok(LocalResponse::Empty(404)),
        };
        if !path.exists() {
            let _span = tracing::debug_span!("pack_archive", %tree).entered();
            // Only a complete archive gets the final name, since a later request is served whatever has that name.
            let unfinished = path.with_extension("new");
            let pack = |tree| match &*kind {
                BlobKind::Artifact(_, withheld) => {
                    zipped::pack(store, &tree, withheld, File::create(&unfinished)?)
                }
                _ => tarball::join(store, &tree, File::create(&unfinished)?),
            };
            if let Err(fault) = store.read_tree(tree).and_then(pack) {
                let Some(entry) =
                    store.entries(Some(&job.spec.project))?.into_iter().find(|entry| entry.tree == tree)
                else {
                    return Err(fault.into());
                };
                store.drop_if_damaged(&entry, fault)?;
                return Err(StepError::failed(format!(
                    "the cache `{}` is damaged, and has been dropped",
                    entry.key
                )));
            }
            fs_err::rename(unfinished, &path)?;
        }
        Ok(LocalResponse::File(File::open(&*path)?.into_parts().0, media_type))
    }
}
