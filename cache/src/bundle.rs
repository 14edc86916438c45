//! One file with a run and all that it refers to.
//!
//! It is the line `repro-bundle 1`, a tar archive under zstd, and the 32 bytes of the SHA-256 of all before them.
//! The archive holds `run.json`, `inputs.json`, `logs/POSITION`, each tree as `trees/DIGEST`, and then their
//! files as `objects/DIGEST`. No name in it is ever used as a path.
//!
//! A thin bundle has format 2, so that a reader which would take it for a whole one refuses it. `thin.json` follows its
//! inputs, and `listings/DIGEST` its logs: see [`ThinParts`].

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use fs_err::{self as fs, File};
use repro_model::{Digest, Omissions, RecordError, RunInputs, RunRecord};

use crate::documents::{
    INPUTS, MAX_DOCUMENT_BYTES, OMISSIONS, RECORD, parse_documents, parse_thin_documents,
};
use crate::error::with_path;
use crate::place::advance;
use crate::sparse::PIECE;
use crate::store::unreadable;
use crate::thin_runs::listing_path;
use crate::{Content, Error, Lease, Meter, NewFile, Result, ThinParts, Totals, Tree};

const FULL_FORMAT: u32 = 1;
const THIN_FORMAT: u32 = 2;
/// A thin bundle is small, so it can afford a slower level of zstd.
const THIN_LEVEL: i32 = 9;
const FORMAT_PREFIX: &str = "repro-bundle ";
const MAX_LOG_BYTES: u64 = 64 << 30;

/// Whether a file that starts with these bytes is a bundle, of any format.
pub fn is_bundle(start: &[u8]) -> bool {
    start.starts_with(FORMAT_PREFIX.as_bytes())
}

impl Lease<'_> {
    /// Writes a run's bundle, and returns its size. The file appears whole or not at all, and only its owner may
    /// read it.
    pub fn write_bundle(&self, run: &RunRecord, path: &Path, meter: &dyn Meter) -> Result<u64> {
        self.write_bundle_without(run, &[], path, meter)
    }

    /// Like [`Lease::write_bundle`], but leaves out some trees that the reader gets in another way.
    pub fn write_bundle_without(
        &self,
        run: &RunRecord,
        left_out: &[Digest],
        path: &Path,
        meter: &dyn Meter,
    ) -> Result<u64> {
        self.write(run, &self.inputs(run)?, left_out, None, path, meter)
    }

    /// Writes a thin bundle. The record lists the trees that it has whole, and the lease must hold those.
    pub fn write_thin_bundle(
        &self,
        run: &RunRecord,
        inputs: &RunInputs,
        thin: &ThinParts,
        path: &Path,
        meter: &dyn Meter,
    ) -> Result<u64> {
        self.write(run, inputs, &[], Some(thin), path, meter)
    }

    fn write(
        &self,
        run: &RunRecord,
        inputs: &RunInputs,
        left_out: &[Digest],
        thin: Option<&ThinParts>,
        path: &Path,
        meter: &dyn Meter,
    ) -> Result<u64> {
        let _span = tracing::info_span!("write_bundle", run = %run.id).entered();
        let store = self.store;
        let inputs = serde_json::to_vec(inputs)?;
        let trees: Vec<&Digest> = run.trees.iter().filter(|tree| !left_out.contains(tree)).collect();
        let mut objects = Vec::new();
        let mut seen = HashSet::new();
        for &tree in &trees {
            objects.extend(store.read_tree(*tree)?.objects().filter(|object| seen.insert(*object)));
        }
        store.packs().sort_by_block(&mut objects, |(digest, _)| Some(*digest))?;
        meter
            .begin(Totals { files: objects.len() as u64, bytes: objects.iter().map(|(_, size)| size).sum() });

        let file_error = file_error(path);
        let new = NewFile::beside(path, 0o600).map_err(Error::File)?;
        let mut staged = new.file();
        let format = if thin.is_some() { THIN_FORMAT } else { FULL_FORMAT };
        writeln!(staged, "{FORMAT_PREFIX}{format}").map_err(&file_error)?;
        let mut packer =
            zstd::Encoder::new(&mut staged, thin.map_or(0, |_| THIN_LEVEL)).map_err(&file_error)?;
        packer.multithread(rayon::current_num_threads().min(8) as u32).map_err(&file_error)?;
        let mut archive = tar::Builder::new(packer);
        let mut add = |name: &str, size: u64, content: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_size(size);
            header.set_mode(0o644);
            let content = BufReader::with_capacity(PIECE, content.take(size));
            archive.append_data(&mut header, name, content).map_err(&file_error)
        };
        let record = RunRecord { imported: None, ..run.clone() }.to_json();
        add(RECORD, record.len() as u64, &mut record.as_bytes())?;
        add(INPUTS, inputs.len() as u64, &mut inputs.as_slice())?;
        if let Some(thin) = thin {
            let omissions = serde_json::to_vec(&thin.omissions)?;
            add(OMISSIONS, omissions.len() as u64, &mut omissions.as_slice())?;
        }
        for step in (0..run.steps.len()).filter(|step| store.log_path(&run.id, *step).exists()) {
            let mut log = File::open(store.log_path(&run.id, step))?;
            add(&format!("logs/{step}"), log.metadata()?.len(), &mut log)?;
        }
        for bytes in thin.iter().flat_map(|thin| &thin.listings).map(Tree::encode) {
            add(
                &format!("listings/{}", Digest::of(&bytes).hex()),
                bytes.len() as u64,
                &mut bytes.as_slice(),
            )?;
        }
        for tree in trees {
            let bytes = store.read_object(*tree)?;
            add(&format!("trees/{}", tree.hex()), bytes.len() as u64, &mut bytes.as_slice())?;
        }
        for (digest, size) in objects {
            let mut object = store.open_object(digest)?;
            if Digest::of_reader(&mut object).map_err(unreadable(digest))? != (digest, size) {
                return Err(Error::Damaged(digest));
            }
            object.rewind()?;
            add(&format!("objects/{}", digest.hex()), size, &mut object)?;
            advance(meter, size as usize)?;
        }
        archive.into_inner().and_then(zstd::Encoder::finish).map_err(&file_error)?;
        staged.rewind().map_err(&file_error)?;
        let (digest, size) = Digest::of_reader(&mut staged).map_err(&file_error)?;
        staged.write_all(&digest.0).map_err(&file_error)?;
        new.persist(path).map_err(Error::File)?;
        Ok(size + digest.0.len() as u64)
    }

    /// Imports a bundle's run and its content, and nothing else. A bundle that is refused adds nothing.
    pub fn read_bundle(&self, path: &Path, meter: &dyn Meter) -> Result<RunRecord> {
        self.read(path, None, meter)
    }

    /// Adds a run that this user made on another machine, as if it had been made here. The lease must already hold
    /// the trees that were `left_out`.
    pub fn read_own_bundle(&self, path: &Path, left_out: &[Digest], meter: &dyn Meter) -> Result<RunRecord> {
        self.read(path, Some(left_out), meter)
    }

    fn read(&self, path: &Path, left_out: Option<&[Digest]>, meter: &dyn Meter) -> Result<RunRecord> {
        let invalid = |cause: String| Error::InvalidBundle { path: path.into(), cause };
        let _span = tracing::info_span!("read_bundle").entered();
        let file_error = file_error(path);
        let mut file = File::open(path).map_err(Error::File)?.into_parts().0;
        let mut header = Vec::new();
        BufReader::new((&file).take(32)).read_until(b'\n', &mut header).map_err(&file_error)?;
        let is_thin = match String::from_utf8_lossy(&header)
            .strip_prefix(FORMAT_PREFIX)
            .and_then(|rest| rest.trim().parse().ok())
        {
            Some(FULL_FORMAT) => false,
            Some(THIN_FORMAT) if left_out.is_none() => true,
            Some(found) if found > THIN_FORMAT => {
                return Err(invalid(format!(
                    "is a bundle of format {found}, and this repro reads up to format {THIN_FORMAT}"
                )));
            }
            _ => return Err(invalid("is not a bundle of repro's".into())),
        };
        // The checksum in the last 32 bytes is checked before anything is unpacked.
        let length = file.metadata().map_err(&file_error)?.len().saturating_sub(32);
        let mut stated = Digest([0; 32]);
        file.read_at(&mut stated.0, length).map_err(&file_error)?;
        file.rewind().map_err(&file_error)?;
        if Digest::of_reader((&file).take(length)).map_err(&file_error)?.0 != stated {
            return Err(invalid("is damaged: it is truncated or altered, and fails its checksum".into()));
        }
        if let Some(known) = self.store.imported_run(stated)? {
            return Ok(known);
        }

        file.seek(io::SeekFrom::Start(header.len() as u64)).map_err(&file_error)?;
        let packed = file.take(length.saturating_sub(header.len() as u64));
        let logs = self.directory("run")?;
        let archive = zstd::Decoder::new(packed).map_err(&file_error)?;
        let unpacked = self.unpack(archive, is_thin, left_out.unwrap_or_default(), &logs, meter);
        // Most failures to unpack are the bundle's fault. These few are this machine's, and keep their kind.
        let record = unpacked.map_err(|error| match error {
            Error::Interrupted | Error::Index(_) => error,
            _ if error.is_disk_full() => error,
            _ => invalid(format!("is not a valid bundle: {error}")),
        })?;
        if left_out.is_some() { self.add_run(record, &logs) } else { self.import_run(record, stated, &logs) }
    }

    /// Checks and stores the archive's content, and writes its inputs and logs to the folder `logs`.
    fn unpack(
        &self,
        archive: impl Read,
        is_thin: bool,
        left_out: &[Digest],
        logs: &Path,
        meter: &dyn Meter,
    ) -> Result<RunRecord> {
        let fault = |cause: String| Error::File(io::Error::other(cause));
        let mut archive = tar::Archive::new(archive);
        let mut members = archive.entries()?.raw(true).map(|member| {
            member.map(|member| (String::from_utf8_lossy(&member.path_bytes()).into_owned(), member))
        });
        let document = |name: &str, mut member: tar::Entry<_>| {
            if member.size() > MAX_DOCUMENT_BYTES {
                return Err(fault(format!("`{name}` is larger than {} MiB", MAX_DOCUMENT_BYTES >> 20)));
            }
            let mut bytes = Vec::new();
            member.read_to_end(&mut bytes).map_err(Error::File)?;
            Ok(bytes)
        };
        let mut next = |wanted: &str| match members.next().transpose()? {
            Some((name, member)) if name == wanted => document(wanted, member),
            _ => Err(fault(format!("it lacks `{wanted}`"))),
        };
        let record = next(RECORD)?;
        let inputs = next(INPUTS)?;
        let parse = if is_thin { parse_thin_documents } else { parse_documents };
        let (record, parsed) = parse(&record, &inputs).map_err(fault)?;
        if is_thin {
            let omissions = next(OMISSIONS)?;
            serde_json::from_slice::<Omissions>(&omissions).map_err(RecordError::from)?;
            fs::write(logs.join(OMISSIONS), omissions)?;
        }
        let trees: BTreeSet<Digest> =
            record.trees.iter().copied().filter(|tree| !left_out.contains(tree)).collect();
        fs::write(logs.join(INPUTS), inputs)?;

        // Every tree and object must come with the bundle, even if the store has it. Otherwise knowing a digest
        // would be enough to bring this store's content into a sandbox.
        let mut pending_trees = trees.clone();
        let mut pending_objects = HashMap::new();
        // The recorder reads a response by its digest alone. Those of a thin bundle are checked once they are fetched.
        let exchanges = parsed.exchanges.iter().filter(|_| !is_thin && left_out.is_empty());
        let mut pending_bodies: BTreeSet<Digest> =
            exchanges.filter_map(|exchange| Some(exchange.body?.0)).collect();
        let batch = self.batch()?;
        let mut buffer = vec![0; PIECE];
        for member in members {
            let (name, mut member) = member?;
            let (kind, id) = name.split_once('/').unwrap_or_default();
            let (expected, found) = match (kind, Digest::from_hex(id), id.parse::<usize>()) {
                ("logs", _, Ok(step)) if step < record.steps.len() && member.size() <= MAX_LOG_BYTES => {
                    io::copy(&mut member, &mut File::create(logs.join(format!("{step}.log")))?)?;
                    continue;
                }
                ("listings", Ok(digest), _) if is_thin => {
                    let bytes = document(&name, member)?;
                    Tree::decode(&bytes)?;
                    fs::write(listing_path(logs, digest), &bytes)?;
                    (digest, Digest::of(bytes))
                }
                ("trees", Ok(digest), _) if pending_trees.remove(&digest) => {
                    let bytes = document(&name, member)?;
                    pending_objects.extend(Tree::decode(&bytes)?.objects());
                    if pending_trees.is_empty() {
                        meter.begin(Totals {
                            files: pending_objects.len() as u64,
                            bytes: pending_objects.values().fold(0, |sum, size| size.saturating_add(sum)),
                        });
                    }
                    (digest, batch.add(bytes.as_slice())?.0)
                }
                ("objects", Ok(digest), _) if pending_objects.remove(&digest) == Some(member.size()) => {
                    pending_bodies.remove(&digest);
                    let progress = |piece: &[u8]| advance(meter, piece.len());
                    (digest, batch.add_with(member, &mut buffer, Error::File, progress)?.digest)
                }
                _ => return Err(fault(format!("`{}` does not belong in it", name.escape_debug()))),
            };
            if found != expected {
                return Err(fault(format!("`{name}` has other content than its name says")));
            }
        }
        if let Some(absent) = pending_trees.iter().chain(pending_objects.keys()).chain(&pending_bodies).next()
        {
            return Err(fault(format!("it lacks {absent}")));
        }
        batch.commit_all(&trees.into_iter().map(Content::Tree).collect::<Vec<_>>())?;
        Ok(record)
    }
}

/// Returns a function that reports an I/O error as one about the bundle at `path`.
fn file_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::File(with_path(path)(error))
}
