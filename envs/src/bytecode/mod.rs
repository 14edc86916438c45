//! Compiles Python sources, since a run's own bytecode is thrown away with it.
//!
//! Python notices stale bytecode by its source's mtime. All files of a layer have one mtime, and `normalise`
//! stamps bytecode to match it, so bytecode that may not be its source's has to go before that.

mod marshal;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use repro_model::Digest;
use repro_sandbox::Files;
use rustix::fs::AtFlags;
use walkdir::WalkDir;

use crate::Result;
use crate::build_sandbox::{BuildSandbox, Task};
use crate::error::failed_to;

/// A process's output depends on what it compiled before, so the number of processes is the same on every
/// machine.
const PROCESSES: usize = 4;
const MAX_FILE_BYTES: u64 = 1 << 30;
/// conda-build pads the prefix that it builds in with this word.
const PLACEHOLDER: &str = "_placehold_placehold";

/// One package's files by their paths in the sandbox, with the digests that they have in its archive.
pub type Shipped = HashMap<PathBuf, Digest>;

/// The environment whose new files are compiled.
pub struct NewFiles<'a> {
    pub prefix: &'a str,
    /// The host's path of the prefix's new files.
    pub on_host: &'a Path,
    /// The version of the environment's Python, if it has one.
    pub python: Option<&'a str>,
    /// The packages whose own bytecode may stay.
    pub shipped: &'a [Shipped],
}

/// Replaces stale bytecode, and compiles the new sources in `site-packages` that have none.
pub fn compile_bytecode(sandbox: &mut BuildSandbox, new: &NewFiles) -> Result<()> {
    // A script of the layer may have put a link on the way to the prefix, which would lead the walk out of it.
    let mut way = new.on_host.ancestors().take(Path::new(new.prefix).iter().count().saturating_sub(1));
    if way.any(Path::is_symlink) {
        return Ok(());
    }
    let entries = WalkDir::new(new.on_host).follow_root_links(false).into_iter().flatten();
    let paths: Vec<PathBuf> = entries
        .filter(|entry| entry.file_type().is_file())
        .filter_map(|entry| Some(Path::new(new.prefix).join(entry.path().strip_prefix(new.on_host).ok()?)))
        .collect();
    let orphaned = remove_stale(sandbox.files(), &paths, new.shipped)?;
    let Some(python) = new.python.filter(|version| version.starts_with("3.")) else { return Ok(()) };

    let tag = format!("cpython-{}.pyc", python.split('.').take(2).collect::<String>());
    let bytecode_of = |source: &Path| {
        source.with_file_name("__pycache__").join(source.with_extension(&tag).file_name().unwrap_or_default())
    };
    let library = Path::new(new.prefix).join("lib");
    let is_wanted = |path: &&PathBuf| {
        path.extension().is_some_and(|extension| extension == "py")
            && path.starts_with(&library)
            && (orphaned.contains(*path) || path.iter().any(|part| part == "site-packages"))
            && sandbox.files().kind(&bytecode_of(path)).is_err()
    };
    let wanted: BTreeSet<&PathBuf> = paths.iter().filter(is_wanted).collect();
    compile(sandbox, new.prefix, &wanted)?;

    let files = sandbox.files();
    Ok(wanted.par_iter().try_for_each(|source| {
        let path = bytecode_of(source);
        let rewritten = files.read(&path, MAX_FILE_BYTES).ok().and_then(|file| marshal::canonical(&file));
        rewritten.map_or(Ok(()), |file| replace(files, &path, &file))
    })?)
}

fn compile(sandbox: &mut BuildSandbox, prefix: &str, sources: &BTreeSet<&PathBuf>) -> Result<()> {
    let mut lists = [const { String::new() }; PROCESSES];
    for (index, source) in sources.iter().enumerate() {
        lists[index % PROCESSES] += &format!("{}\n", source.display());
    }
    let mut tasks = Vec::new();
    for (index, list) in lists.iter().enumerate().filter(|(_, list)| !list.is_empty()) {
        sandbox.write(&format!("sources-{index}"), list)?;
        // Packages ship files for other versions of Python, which do not compile.
        let script = r#""$1/bin/python" -S -W ignore -m compileall -qq -i "sources-$2" || true"#;
        tasks.push(Task::script("Compiling Python bytecode", script, [prefix.to_owned(), index.to_string()]));
    }
    sandbox.run_together(tasks)?;
    Ok(())
}

/// Removes the stale bytecode among `paths`, and returns the paths of its sources.
fn remove_stale(files: &Files, paths: &[PathBuf], shipped: &[Shipped]) -> io::Result<BTreeSet<PathBuf>> {
    let is_stale = |(bytecode, source): &(&PathBuf, PathBuf)| {
        let read = |path| files.read(path, MAX_FILE_BYTES);
        match (read(bytecode), read(source)) {
            (Ok(code), Ok(text)) => {
                let digests = [(*bytecode, Digest::of(&code)), (source, Digest::of(&text))];
                let has_both = |package: &Shipped| {
                    digests.iter().all(|(path, digest)| package.get(*path) == Some(digest))
                };
                !shipped.iter().any(has_both) || !fits(&code, text.len())
            }
            // Without a source, Python reads bytecode only if it lies in the source's place.
            _ => bytecode.parent() != source.parent(),
        }
    };
    let stale: Vec<_> =
        paths.par_iter().filter_map(|path| Some((path, source_of(path)?))).filter(is_stale).collect();
    let mut sources = BTreeSet::new();
    for (bytecode, source) in stale {
        remove(files, bytecode)?;
        sources.insert(source);
    }
    Ok(sources)
}

/// Returns `NAME.py` for `__pycache__/NAME.TAG.pyc` and for `NAME.pyc`.
fn source_of(bytecode: &Path) -> Option<PathBuf> {
    let name = bytecode.file_name()?.to_str()?.strip_suffix(".pyc")?;
    let folder = bytecode.parent()?;
    if !folder.ends_with("__pycache__") {
        return Some(bytecode.with_extension("py"));
    }
    let (module, _) = name.rsplit_once(".cpython-").or(name.rsplit_once(".pypy"))?;
    Some(folder.with_file_name(format!("{module}.py")))
}

/// Whether bytecode is free of the prefix that it was built in, and is of a source with this size as far as its
/// header tells. Python's own package edits `_sysconfigdata` after compiling it.
fn fits(bytecode: &[u8], source_size: usize) -> bool {
    let header = bytecode
        .first_chunk()
        .and_then(|magic| bytecode.get(..marshal::header_length(u16::from_le_bytes(*magic))));
    let Some(header) = header else { return false };
    let has_hash = header.len() == 16 && header[4] != 0;
    (has_hash || header.ends_with(&(source_size as u32).to_le_bytes()))
        && !String::from_utf8_lossy(bytecode).contains(PLACEHOLDER)
}

fn remove(files: &Files, path: &Path) -> io::Result<()> {
    let (folder, name) = files.parent_of(path)?;
    rustix::fs::unlinkat(folder, name, AtFlags::empty()).map_err(failed_to("remove", path))
}

/// Removes the file before writing it, because bytecode has its source's mode, which may be read-only.
fn replace(files: &Files, path: &Path, content: &[u8]) -> io::Result<()> {
    remove(files, path)?;
    files.write(path, content)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bytecode_that_came_with_the_same_source_stays() {
        let folder = tempfile::tempdir().unwrap();
        let files = Files::under(folder.path()).unwrap();
        files.create_directory("/__pycache__".as_ref()).unwrap();
        let code = |size: u8, body: &str| {
            [b"\x55\x0d\r\n\0\0\0\0time", &[size, 0, 0, 0][..], body.as_bytes()].concat()
        };
        let mut shipped = Shipped::new();
        let mut paths = Vec::new();
        for (name, bytecode, in_archive, installed) in [
            ("same", code(3, "N"), "a=1", "a=1"),
            ("relocated", code(3, "N"), "a=1", "a=2"),
            ("edited_after_compiling", code(4, "N"), "a=1", "a=1"),
            ("padded", code(3, "/_h_env_placehold_placehold/a.py"), "a=1", "a=1"),
        ] {
            let path = PathBuf::from(format!("/__pycache__/{name}.cpython-38.pyc"));
            let source = PathBuf::from(format!("/{name}.py"));
            files.write(&path, &bytecode).unwrap();
            files.write(&source, installed.as_bytes()).unwrap();
            shipped.extend([(path.clone(), Digest::of(bytecode)), (source, Digest::of(in_archive))]);
            paths.push(path);
        }
        for path in ["/sourceless.pyc", "/__pycache__/gone.cpython-38.pyc"] {
            files.write(path.as_ref(), &code(3, "N")).unwrap();
            paths.push(path.into());
        }
        remove_stale(&files, &paths, &[shipped]).unwrap();
        paths.retain(|path| files.kind(path).is_ok());
        assert_eq!(paths, ["/__pycache__/same.cpython-38.pyc", "/sourceless.pyc"].map(PathBuf::from));
    }
}
