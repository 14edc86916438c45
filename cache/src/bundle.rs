//! One file with a run and all that it refers to.
//!
//! It is the line `repro-bundle 1`, a tar archive under zstd, and the 32 bytes of the SHA-256 of all before them.
//! The archive holds `run.json`, `inputs.json`, `logs/POSITION`, each tree as `trees/DIGEST`, and then their
//! files as `objects/DIGEST`. No name in it is ever used as a path.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use fs_err::{self as fs, File};
use repro_model::{Digest, RunRecord};

use crate::place::advance;
use crate::runs::{INPUTS, RECORD, check_documents};
use crate::sparse::PIECE;
use crate::{Content, Error, Lease, Meter, NewFile, Result, Totals, Tree};

const FORMAT: u32 = 1;
const FORMAT_PREFIX: &str = "repro-bundle ";
/// The limit on what is read into memory: the record, the inputs, and each tree.
pub(crate) const MAX_DOCUMENT_BYTES: u64 = 512 << 20;
const MAX_LOG_BYTES: u64 = 64 << 30;

/// Whether a file that starts so is a bundle, of any format.
pub fn is_bundle(start: &[u8]) -> bool {
    start.starts_with(FORMAT_PREFIX.as_bytes())
}

impl Lease<'_> {
    /// Returns the bundle's size. The file appears whole or not at all, and only its owner may read it.
    pub fn write_bundle(&self, run: &RunRecord, path: &Path, meter: &dyn Meter) -> Result<u64> {
        self.write_bundle_without(run, &[], path, meter)
    }

    /// The same without some trees, for a reader who gets those in another way.
    pub fn write_bundle_without(
        &self,
        run: &RunRecord,
        left_out: &[Digest],
        path: &Path,
        meter: &dyn Meter,
    ) -> Result<u64> {
        let (store, inputs) = (self.store, serde_json::to_vec(&self.inputs(run)?)?);
        let trees: Vec<&Digest> = run.trees.iter().filter(|tree| !left_out.contains(tree)).collect();
        let mut objects = BTreeSet::new();
        for &tree in &trees {
            objects.extend(store.read_tree(*tree)?.objects());
        }
        meter
            .begin(Totals { files: objects.len() as u64, bytes: objects.iter().map(|(_, size)| size).sum() });

        let new = NewFile::beside(path, 0o600)?;
        let mut staged = new.file();
        writeln!(staged, "{FORMAT_PREFIX}{FORMAT}")?;
        let mut packer = zstd::Encoder::new(&mut staged, 0)?;
        packer.multithread(rayon::current_num_threads().min(8) as u32)?;
        let mut archive = tar::Builder::new(packer);
        let mut add = |name: &str, size: u64, content: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_size(size);
            header.set_mode(0o644);
            archive.append_data(&mut header, name, BufReader::with_capacity(PIECE, content.take(size)))
        };
        let record = RunRecord { imported: None, ..run.clone() }.to_json();
        add(RECORD, record.len() as u64, &mut record.as_bytes())?;
        add(INPUTS, inputs.len() as u64, &mut inputs.as_slice())?;
        for step in (0..run.steps.len()).filter(|step| store.log_path(&run.id, *step).exists()) {
            let mut log = File::open(store.log_path(&run.id, step))?;
            add(&format!("logs/{step}"), log.metadata()?.len(), &mut log)?;
        }
        for tree in trees {
            let bytes = store.read_object(*tree)?;
            add(&format!("trees/{}", tree.hex()), bytes.len() as u64, &mut bytes.as_slice())?;
        }
        for (digest, size) in objects {
            let mut object = store.open_object(digest)?;
            if Digest::of_reader(&mut object)? != (digest, size) {
                return Err(Error::Damaged(digest));
            }
            object.rewind().and_then(|()| add(&format!("objects/{}", digest.hex()), size, &mut object))?;
            advance(meter, size as usize)?;
        }
        archive.into_inner()?.finish()?;
        let (digest, size) = staged.rewind().and_then(|()| Digest::of_reader(&mut staged))?;
        staged.write_all(&digest.0)?;
        new.persist(path)?;
        Ok(size + digest.0.len() as u64)
    }

    /// Adds a bundle's run and its content, and nothing else. One that is refused adds nothing.
    pub fn read_bundle(&self, path: &Path, meter: &dyn Meter) -> Result<RunRecord> {
        self.read(path, None, meter)
    }

    /// Adds a run that this user had made on another machine, as if it were made here. The lease holds the
    /// trees that were `left_out`.
    pub fn read_own_bundle(&self, path: &Path, left_out: &[Digest], meter: &dyn Meter) -> Result<RunRecord> {
        self.read(path, Some(left_out), meter)
    }

    fn read(&self, path: &Path, left_out: Option<&[Digest]>, meter: &dyn Meter) -> Result<RunRecord> {
        let invalid = |cause: String| Error::InvalidBundle { path: path.into(), cause };
        let (file, mut header) = (File::open(path)?, Vec::new());
        BufReader::new(file.file().take(32)).read_until(b'\n', &mut header)?;
        match String::from_utf8_lossy(&header)
            .strip_prefix(FORMAT_PREFIX)
            .and_then(|rest| rest.trim().parse().ok())
        {
            Some(FORMAT) => {}
            Some(found) if found > FORMAT => {
                return Err(invalid(format!(
                    "is a bundle of format {found}, and this repro reads up to format {FORMAT}"
                )));
            }
            _ => return Err(invalid("is not a bundle of repro's".into())),
        }
        let (length, mut stated) = (file.metadata()?.len().saturating_sub(32), Digest([0; 32]));
        file.file().read_at(&mut stated.0, length)?;
        if Digest::of_reader(File::open(path)?.take(length))?.0 != stated {
            return Err(invalid("is damaged: it is truncated or altered, and fails its checksum".into()));
        }
        if let Some(known) = self.store.imported_run(stated)? {
            return Ok(known);
        }

        file.file().seek(io::SeekFrom::Start(header.len() as u64))?;
        let packed = file.take(length.saturating_sub(header.len() as u64));
        let logs = self.directory("run")?;
        let unpacked = self.unpack(zstd::Decoder::new(packed)?, left_out.unwrap_or_default(), &logs, meter);
        let record = unpacked.map_err(|error| match error {
            Error::Interrupted | Error::Index(_) => error,
            _ if error.is_disk_full() => error,
            _ => invalid(format!("is not a valid bundle: {error}")),
        })?;
        if left_out.is_some() { self.add_run(record, &logs) } else { self.import_run(record, stated, &logs) }
    }

    fn unpack(
        &self,
        archive: impl Read,
        left_out: &[Digest],
        logs: &Path,
        meter: &dyn Meter,
    ) -> Result<RunRecord> {
        let fault = |cause: String| Error::Io(io::Error::other(cause));
        let mut archive = tar::Archive::new(archive);
        let mut members = archive.entries()?.raw(true).map(|member| {
            member.map(|member| (String::from_utf8_lossy(&member.path_bytes()).into_owned(), member))
        });
        let document = |name: &str, mut member: tar::Entry<_>| match (member.size(), Vec::new()) {
            (..=MAX_DOCUMENT_BYTES, mut bytes) => Ok(member.read_to_end(&mut bytes).map(|_| bytes)?),
            _ => Err(fault(format!("`{name}` is larger than {} MiB", MAX_DOCUMENT_BYTES >> 20))),
        };
        let mut next = |wanted: &str| match members.next().transpose()? {
            Some((name, member)) if name == wanted => document(wanted, member),
            _ => Err(fault(format!("it lacks `{wanted}`"))),
        };
        let (record, inputs) = (next(RECORD)?, next(INPUTS)?);
        let record = check_documents(&record, &inputs)?;
        let trees: BTreeSet<Digest> =
            record.trees.iter().copied().filter(|tree| !left_out.contains(tree)).collect();
        fs::write(logs.join(INPUTS), inputs)?;

        // Each must come with the bundle, so that knowing a digest brings nothing of this store into a sandbox.
        let (mut due_trees, mut due) = (trees.clone(), HashMap::new());
        let (batch, mut buffer) = (self.batch()?, vec![0; PIECE]);
        for member in members {
            let (name, mut member) = member?;
            let (kind, id) = name.split_once('/').unwrap_or_default();
            let (expected, found) = match (kind, Digest::from_hex(id), id.parse::<usize>()) {
                ("logs", _, Ok(step)) if step < record.steps.len() && member.size() <= MAX_LOG_BYTES => {
                    io::copy(&mut member, &mut File::create(logs.join(format!("{step}.log")))?)?;
                    continue;
                }
                ("trees", Ok(digest), _) if due_trees.remove(&digest) => {
                    let bytes = document(&name, member)?;
                    due.extend(Tree::decode(&bytes)?.objects());
                    if due_trees.is_empty() {
                        meter.begin(Totals {
                            files: due.len() as u64,
                            bytes: due.values().fold(0, |sum, size| size.saturating_add(sum)),
                        });
                    }
                    (digest, batch.add(bytes.as_slice())?.0)
                }
                ("objects", Ok(digest), _) if due.remove(&digest) == Some(member.size()) => {
                    (digest, batch.add_with(member, &mut buffer, |piece| advance(meter, piece.len()))?.digest)
                }
                _ => return Err(fault(format!("`{}` does not belong in it", name.escape_debug()))),
            };
            if found != expected {
                return Err(fault(format!("`{name}` has other content than its name says")));
            }
        }
        if let Some(absent) = due_trees.iter().chain(due.keys()).next() {
            return Err(fault(format!("it lacks {absent}")));
        }
        batch.commit_all(&trees.into_iter().map(Content::Tree).collect::<Vec<_>>()).map(|()| record)
    }
}
