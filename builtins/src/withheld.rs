//! The files of artifacts that hold a secret.
//!
//! Later jobs of the build need these files, but the store must not get them, because anything in it may end up in a
//! bundle or on a server. So they are kept in unnamed temporary files, which vanish however the process ends.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fs_err::os::unix::fs::OpenOptionsExt;
use repro_cache::{Artifact, IfPresent, Lease, RunQuery, Tree};
use repro_model::{RunId, RunInputs};
use repro_sandbox::Files;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

/// The files that were kept out of an artifact's tree because they hold a secret.
#[derive(Clone, Default)]
pub struct Withheld {
    /// The contents, by their paths within the artifact.
    pub files: BTreeMap<PathBuf, Content>,
    /// The secrets of the jobs that uploaded the files. A job that downloads the files masks these too.
    pub secrets: BTreeSet<String>,
}

/// A byte range of an unnamed temporary file. Reading consumes the range, so clone it to read it again.
#[derive(Clone)]
pub struct Content {
    spool: Arc<File>,
    start: u64,
    pub size: u64,
}

impl Read for Content {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = buffer.len().min(self.size.try_into().unwrap_or(usize::MAX));
        let count = self.spool.read_at(&mut buffer[..length], self.start)?;
        self.start += count as u64;
        self.size -= count as u64;
        Ok(count)
    }
}

/// Collects the withheld files of one upload, from any thread.
pub struct Collector {
    folder: PathBuf,
    files: Mutex<BTreeMap<PathBuf, Content>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Collector {
    pub fn new(lease: &Lease) -> Self {
        Self { folder: lease.store().root().join("scratch"), files: Mutex::default() }
    }

    pub fn add(&self, path: &Path, content: &mut dyn Read) -> io::Result<()> {
        let mut files = locked(&self.files);
        // All contents share one temporary file, so their number is not limited by file descriptors.
        let spool = match files.values().next() {
            Some(earlier) => earlier.spool.clone(),
            None => Arc::new(self.new_spool()?),
        };
        let start = (&*spool).stream_position()?;
        let size = io::copy(content, &mut &*spool)?;
        files.insert(path.into(), Content { spool, start, size });
        Ok(())
    }

    fn new_spool(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.folder).map_err(|cause| {
            let message =
                format!("failed to create a temporary file in `{}`: {cause}", self.folder.display());
            io::Error::new(cause.kind(), message)
        })
    }

    pub fn finish(&self, secrets: &BTreeSet<String>) -> Withheld {
        let files = std::mem::take(&mut *locked(&self.files));
        Withheld { secrets: if files.is_empty() { BTreeSet::new() } else { secrets.clone() }, files }
    }
}

impl Withheld {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Merges a later upload into this one. `tree` has the later upload's stored files, which also replace ours.
    pub fn overlay(&mut self, tree: &Tree, top: Self) {
        self.files.retain(|path, _| tree.get(path).is_none());
        self.files.extend(top.files);
        self.secrets.extend(top.secrets);
    }

    pub fn moved_into(self, folder: &Path) -> Self {
        let files = self.files.into_iter().map(|(path, content)| (folder.join(path), content)).collect();
        Self { files, ..self }
    }

    /// Writes the files into a folder that has the rest of the artifact.
    pub fn write_into(&self, files: &Files, folder: &Path) -> io::Result<()> {
        for (path, content) in &self.files {
            let path = folder.join(path);
            // An existing file keeps its mode, as it does for the artifact's stored files. Anything else is replaced.
            if files.open(&path).is_err() {
                files.write(&path, b"")?;
            }
            let file = files.resolve(&path, OFlags::WRONLY | OFlags::TRUNC | OFlags::NONBLOCK)?;
            io::copy(&mut content.clone(), &mut File::from(file))?;
        }
        Ok(())
    }
}

/// Holds the withheld files of each artifact that this process has seen, by build and artifact name.
#[derive(Default)]
pub struct WithheldFiles(Mutex<HashMap<(RunId, String), Withheld>>);

/// Describes one artifact in a transfer file. That file's first line is a JSON list of these, and the contents follow
/// in the same order.
#[derive(Serialize, Deserialize)]
struct ManifestEntry {
    name: String,
    secrets: BTreeSet<String>,
    files: Vec<(OsString, u64)>,
}

impl WithheldFiles {
    pub fn of(&self, build: &RunId, name: &str) -> Withheld {
        locked(&self.0).get(&(build.clone(), name.into())).cloned().unwrap_or_default()
    }

    /// Notes the withheld files of an upload whose other files the store has taken as `tree`.
    pub fn add(&self, build: &RunId, name: &str, tree: &Tree, new: Withheld, if_present: IfPresent) {
        let mut all = locked(&self.0);
        let known = all.entry((build.clone(), name.into())).or_default();
        if if_present == IfPresent::Merge { known.overlay(tree, new) } else { *known = new }
    }

    /// Writes the withheld files of the named artifacts, if there are any, into a new transfer file that only this user
    /// can read.
    pub fn send<'n>(
        &self,
        build: &RunId,
        names: impl Iterator<Item = &'n String>,
        path: &Path,
    ) -> io::Result<()> {
        let all = names.map(|name| (name, self.of(build, name)));
        let all: Vec<_> = all.filter(|(_, withheld)| !withheld.is_empty()).collect();
        if all.is_empty() {
            return Ok(());
        }
        let _span = tracing::debug_span!("send_withheld_files", artifacts = all.len()).entered();
        let listed = all.iter().map(|(name, withheld)| ManifestEntry {
            name: (*name).clone(),
            secrets: withheld.secrets.clone(),
            files: withheld.files.iter().map(|(path, content)| (path.into(), content.size)).collect(),
        });
        let mut out =
            BufWriter::new(fs_err::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?);
        writeln!(out, "{}", serde_json::to_string(&listed.collect::<Vec<_>>())?)?;
        for content in all.iter().flat_map(|(_, withheld)| withheld.files.values()) {
            io::copy(&mut content.clone(), &mut out)?;
        }
        out.into_inner()?.sync_data()
    }
}

/// Reads what [`WithheldFiles::send`] wrote, if it wrote anything, and deletes that file.
pub fn receive(lease: &Lease, path: &Path) -> io::Result<HashMap<String, Withheld>> {
    let mut all = HashMap::new();
    let Some(file) = repro_core::absent_as_none(fs_err::File::open(path))? else { return Ok(all) };
    let _span = tracing::debug_span!("receive_withheld_files").entered();
    let mut reader = BufReader::new(file);
    let mut line = String::new();
    reader.read_line(&mut line)?;
    for ManifestEntry { name, secrets, files } in serde_json::from_str::<Vec<ManifestEntry>>(&line)? {
        let collector = Collector::new(lease);
        for (file, size) in &files {
            collector.add(file.as_ref(), &mut (&mut reader).take(*size))?;
        }
        all.insert(name, collector.finish(&secrets));
    }
    // On NFS, deleting a file that is still open would leave a renamed copy of it.
    drop(reader);
    fs_err::remove_file(path)?;
    Ok(all)
}

/// Returns the prefix of the lines in a record's `left_out` that name files of this artifact.
pub fn line_start(name: &str) -> String {
    format!("artifact `{name}`: ")
}

/// Lists the files of the named artifact that a record has left out.
pub fn left_out_of_artifact(inputs: &RunInputs, name: &str) -> Vec<String> {
    let start = line_start(name);
    inputs.left_out.iter().filter_map(|line| line.strip_prefix(&start)).map(String::from).collect()
}

/// Lists the files that are missing from the stored artifact, according to the records of the runs that uploaded it.
pub fn lacking_files(lease: &Lease, build: &RunId, artifact: &Artifact) -> repro_cache::Result<Vec<String>> {
    let query = RunQuery { project: Some(&artifact.project), id_prefix: &artifact.run, limit: u32::MAX };
    let runs = lease.store().runs(query)?;
    let uploaders =
        runs.iter().filter(|run| run.build == *build && run.artifacts.contains_key(&artifact.name));
    let inputs = uploaders.filter_map(|run| lease.inputs_to_read(run).ok());
    Ok(inputs.flat_map(|inputs| left_out_of_artifact(&inputs, &artifact.name)).collect())
}
