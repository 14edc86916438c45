//! The routes that copy files into a container and out of it.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hyper::{Method, StatusCode};
use repro_sandbox::Files;
use rustix::fs::OFlags;
use serde_json::{Value, json};

use crate::archive::{self, PACK, PACK_ROOT, UNPACK};
use crate::container::Container;
use crate::daemon::Daemon;
use crate::fault::{Fault, Outcome};
use crate::http::{Answer, Call};

const TAR: &str = "application/x-tar";
/// The bits of Go's `FileMode` for a folder and for a link.
const IS_FOLDER: u32 = 1 << 31;
const IS_LINK: u32 = 1 << 27;

fn absent(path: &str, container: &Container) -> Fault {
    Fault::absent(format!("Could not find the file {path} in container {}", container.name()))
}

/// Describes a path without following a link at its end.
fn stat(files: &Files, path: &Path) -> io::Result<Value> {
    let entry = std::fs::File::from(files.resolve(path, OFlags::PATH | OFlags::NOFOLLOW)?);
    let found = entry.metadata()?;
    let link = rustix::fs::readlinkat(&entry, "", Vec::new()).ok();
    let target = link.map(|link| path.with_file_name("").join(&*link.to_string_lossy()));
    let kind = if found.is_dir() {
        IS_FOLDER
    } else if found.is_symlink() {
        IS_LINK
    } else {
        0
    };
    Ok(json!({
        "name": path.file_name().unwrap_or("/".as_ref()).to_string_lossy(), "size": found.len(), "mode": found.mode() & 0o777 | kind,
        "mtime": jiff::Timestamp::from_second(found.mtime()).unwrap_or_default(), "linkTarget": target.unwrap_or_default(),
    }))
}

pub fn get(daemon: &Arc<Daemon>, container: Arc<Container>, call: &Call) -> Outcome<Answer> {
    const HEADER: &str = "x-docker-container-path-stat";
    let given = call.get("path");
    let path = Path::new("/").join(given);
    let found = daemon.with_files(&container, |sandbox| {
        stat(sandbox.lock().files(), &path).map_err(|_| absent(given, &container))
    })?;
    let found = STANDARD.encode(found.to_string());
    if call.method == Method::HEAD {
        return Ok(Answer::empty(StatusCode::OK).with(HEADER, found));
    }
    // A path that ends with `/.` asks for what the folder holds.
    let name = path
        .file_name()
        .filter(|_| !given.ends_with("/."))
        .map_or(".".into(), |name| name.to_string_lossy().into_owned());
    Ok(pack(daemon, container, vec![PACK.into(), path.display().to_string(), name]).with(HEADER, found))
}

pub fn export(daemon: &Arc<Daemon>, container: Arc<Container>) -> Answer {
    pack(daemon, container, vec![PACK_ROOT.into()])
}

fn pack(daemon: &Arc<Daemon>, container: Arc<Container>, words: Vec<String>) -> Answer {
    let daemon = daemon.clone();
    Answer::stream(TAR, move |sink| {
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let packed =
            daemon.with_files(&container, |sandbox| archive::run_in(sandbox, &words, &mut io::empty(), sink));
        packed.map_err(|fault| io::Error::other(fault.message))
    })
}

pub fn put(daemon: &Daemon, container: &Container, mut call: Call) -> Outcome<Answer> {
    let folder = Path::new("/").join(call.get("path")).display().to_string();
    daemon.with_files(container, |sandbox| {
        if !sandbox.lock().files().metadata(folder.as_ref()).map_err(|_| absent(&folder, container))?.is_dir()
        {
            return Err(Fault::invalid("extraction point is not a directory"));
        }
        archive::run_in(sandbox, &[UNPACK, &folder], &mut call.body, &mut io::sink())
    })?;
    Ok(Answer::empty(StatusCode::OK))
}
