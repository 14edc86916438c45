//! Writes runs straight into a storage. Tests and benchmarks need more of them than there is time to push.

use std::collections::HashSet;
use std::sync::Arc;

use repro_cache::remote::chunk::{Packer, cut, frames};
use repro_cache::remote::wire::{INPUTS, RECORD, project_key};
use repro_cache::{Entry, Node, Tree};
use repro_model::{Digest, RunInputs, RunRecord};

use crate::facts::{Fact, Facts, Id, Kind, Packed, Root, Run, RunDetails, Scope};
use crate::log::Log;
use crate::{Error, Result, Storage};

const RUNS_PER_PACK: usize = 1000;

/// Adds each run, which comes with the logs of its first steps, to the project. Returns the runs' ids.
pub fn add_runs(
    storage: Storage,
    project: &str,
    runs: impl Iterator<Item = (RunRecord, Vec<Vec<u8>>)>,
) -> Result<Vec<String>> {
    let storage = Arc::new(storage);
    let key = project_key(project);
    let log = Log::new(storage.clone(), format!("projects/{key}/log"));
    let inputs = serde_json::to_vec(&RunInputs::default()).map_err(Error::invalid)?;
    let mut runs = runs.peekable();
    let mut names = Vec::new();
    while runs.peek().is_some() {
        let mut pack =
            Pack { id: Id::new(), packer: Packer::new()?, held: HashSet::new(), facts: Vec::new() };
        for (record, logs) in runs.by_ref().take(RUNS_PER_PACK) {
            names.push(pack.add_run(project, &record, &inputs, &logs)?);
        }
        let packed = frames(&pack.packer.frames).map(|frame| {
            frame.map(|frame| Packed {
                digest: frame.digest,
                size: frame.size,
                length: frame.bytes.len() as u32,
            })
        });
        pack.facts.insert(0, (pack.id, Fact::Pack(packed.collect::<Result<_, _>>()?)));
        storage.put(&format!("projects/{key}/packs/{}", pack.id), pack.packer.frames.into())?;
        log.append(pack.facts, &|_| Ok(()))?;
    }
    Ok(names)
}

struct Pack {
    id: Id,
    packer: Packer,
    held: HashSet<Digest>,
    facts: Facts,
}

impl Pack {
    fn add_run(
        &mut self,
        project: &str,
        record: &RunRecord,
        inputs: &[u8],
        logs: &[Vec<u8>],
    ) -> Result<String> {
        let document = record.to_json();
        let documents = [(RECORD.to_owned(), document.as_bytes()), (INPUTS.to_owned(), inputs)];
        let logs = logs.iter().enumerate().map(|(step, log)| (format!("logs/{step}"), log.as_slice()));
        let mut packs = vec![self.id];
        let mut files = Vec::new();
        for (path, content) in documents.into_iter().chain(logs) {
            let digest = self.add_object(content, &mut packs)?;
            let node = Node::File { mode: 0o644, size: content.len() as u64, digest, crc: None };
            files.push(Entry { path: path.into(), mtime: None, node, owner: None });
        }
        let tree =
            self.add_object(&Tree::with_parents(files).map_err(Error::invalid)?.encode(), &mut packs)?;
        let details = RunDetails::of(record, record.commit.as_ref(), record.is_clean()).into();
        let name = Run::name_of(record, Digest::of(&document));
        let root = Root {
            project: project.into(),
            scope: Scope { git_ref: record.git_ref.clone(), owner: None },
            name: name.clone(),
            tree,
            packs,
            kind: Kind::DescribedRun { run: Run::of(record)?, details },
        };
        self.facts.push((Id::new(), Fact::Root(root.into())));
        Ok(name)
    }

    /// Adds an object's chunks. If it has several, its recipe joins `packs`.
    fn add_object(&mut self, content: &[u8], packs: &mut Vec<Id>) -> Result<Digest> {
        let digest = Digest::of(content);
        let is_large = content.len() > repro_cache::remote::chunk::MAX_CHUNK_BYTES;
        let layout = if is_large {
            cut(content).collect::<Result<_, _>>()?
        } else {
            vec![(digest, content.len() as u32)]
        };
        let mut rest = content;
        for (digest, size) in &layout {
            let (chunk, after) = rest.split_at(*size as usize);
            rest = after;
            if self.held.insert(*digest) {
                self.packer.add(*digest, chunk)?;
            }
        }
        if is_large {
            let recipe = Id::new();
            packs.push(recipe);
            self.facts.push((recipe, Fact::Recipe(digest, layout.iter().map(|chunk| chunk.0).collect())));
        }
        Ok(digest)
    }
}
