//! Archives on their way to and from an action. Uploads follow Azure's block blobs.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;

use repro_model::Digest;
use repro_recorder::{LOCAL_HOST, LocalAnswer, LocalCall};

use super::{MAX_REQUEST_BYTES, tarball, zipped};
use crate::job::{ActionStep, StepError, StepResult};
use crate::withheld::Withheld;

#[derive(Clone)]
pub enum Holds {
    /// With `is_tarball`, its client unpacks it, and so does not mind how it is compressed.
    NewEntry {
        key: String,
        version: String,
        is_tarball: bool,
    },
    NewArtifact {
        name: String,
        is_zip: bool,
        days: i64,
    },
    Entry(Digest),
    Artifact(Digest, Withheld),
    Nothing,
}

pub struct Blob {
    pub holds: Holds,
    /// Its folder has the blocks too.
    path: PathBuf,
    /// By id, the number of each block's file.
    blocks: HashMap<String, usize>,
}

pub fn address(number: usize) -> String {
    format!("http://{LOCAL_HOST}/blobs/{number}")
}

impl Blob {
    pub fn write_at(&self, offset: u64, mut body: &File) -> io::Result<()> {
        let mut file = File::options().create(true).write(true).truncate(false).open(&self.path)?;
        file.seek(SeekFrom::Start(offset))?;
        io::copy(&mut body, &mut file).map(drop)
    }

    pub fn put(&mut self, call: &LocalCall) -> StepResult<LocalAnswer> {
        if !matches!(self.holds, Holds::NewEntry { .. } | Holds::NewArtifact { .. }) {
            return Err(StepError::failed("an action wrote to an upload that has ended"));
        }
        let query: HashMap<_, _> = call.url().query_pairs().collect();
        let block = |number: usize| self.path.with_extension(number.to_string());
        match (query.get("comp").map(AsRef::as_ref), query.get("blockid")) {
            (Some("block"), Some(id)) => {
                let next = self.blocks.len();
                io::copy(
                    &mut &call.body,
                    &mut File::create(block(*self.blocks.entry(id.to_string()).or_insert(next)))?,
                )?;
            }
            (Some("blocklist"), _) => {
                let (list, mut whole) =
                    (io::read_to_string((&call.body).take(MAX_REQUEST_BYTES))?, File::create(&self.path)?);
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
            _ => drop(io::copy(&mut &call.body, &mut File::create(&self.path)?)?),
        }
        Ok(LocalAnswer::Empty(201))
    }

    /// Ends an upload that should have that many bytes.
    pub fn take(&mut self, size: &str) -> StepResult<File> {
        self.holds = Holds::Nothing;
        let file = File::open(&self.path)
            .map_err(|_| StepError::failed("an action ended an upload that it had not made"))?;
        self.path.parent().map(repro_cache::remove_all).transpose()?;
        match file.metadata()?.len() {
            found if size.is_empty() || size == found.to_string() => Ok(file),
            found => Err(StepError::failed(format!("an upload has {found} bytes, and should have {size}"))),
        }
    }
}

impl ActionStep<'_, '_> {
    pub(super) fn new_blob(&mut self, holds: Holds) -> StepResult<usize> {
        let path = self.lease().directory("blob")?.join("blob");
        self.job.toolkit.blobs.push(Blob { holds, path, blocks: HashMap::new() });
        Ok(self.job.toolkit.blobs.len())
    }

    pub(super) fn blob(&mut self, number: &str) -> StepResult<&mut Blob> {
        let found = number
            .parse::<usize>()
            .ok()
            .and_then(|number| self.job.toolkit.blobs.get_mut(number.checked_sub(1)?));
        found.ok_or_else(|| {
            StepError::failed(format!("an action named the upload or download {number}, which there is not"))
        })
    }

    /// The number of the latest upload that fits.
    pub(super) fn upload(&self, is_it: impl Fn(&Holds) -> bool) -> String {
        self.job
            .toolkit
            .blobs
            .iter()
            .rposition(|blob| is_it(&blob.holds))
            .map_or(0, |position| position + 1)
            .to_string()
    }

    pub(super) fn download(&mut self, number: &str) -> StepResult<LocalAnswer> {
        let (store, project) = (self.lease().store(), self.job.record.project.clone());
        let Blob { holds, path, .. } = self.blob(number)?;
        let (tree, kind) = match holds {
            Holds::Entry(tree) => (*tree, "application/octet-stream"),
            Holds::Artifact(tree, _) => (*tree, "application/zip"),
            _ => return Ok(LocalAnswer::Empty(404)),
        };
        if !path.exists() {
            let unfinished = path.with_extension("new");
            let pack = |tree| match &*holds {
                Holds::Artifact(_, withheld) => {
                    zipped::pack(store, &tree, withheld, File::create(&unfinished)?)
                }
                _ => tarball::join(store, &tree, File::create(&unfinished)?),
            };
            if let Err(fault) = store.read_tree(tree).and_then(pack) {
                let Some(entry) = store.entries(Some(&project))?.into_iter().find(|entry| entry.tree == tree)
                else {
                    return Err(fault.into());
                };
                store.drop_if_damaged(&entry, fault)?;
                return Err(StepError::failed(format!(
                    "the cache `{}` is damaged, and has been dropped",
                    entry.key
                )));
            }
            std::fs::rename(unfinished, &path)?;
        }
        Ok(LocalAnswer::File(File::open(path)?, kind))
    }
}
