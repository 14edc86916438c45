//! `repro cp`

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::NewFile;
use repro_core::{Error, Host, Result, plain_path};
use repro_job::KeptFiles;
use repro_runner::Recorded;
use repro_sandbox::{Files, Kind};
use serde_json::json;

use super::recorded::{Granted, with_recorded};
use crate::args::{Cp, Global, Grants};
use crate::failure::{Exit, SUCCESS};
use crate::progress::Live;
use crate::setup;
use crate::ui::{self, Out};

pub fn run(global: &Global, arguments: &Cp) -> Exit {
    let Cp { source: (run, path), destination, secrets, devices } = arguments;
    let grants = &Grants { devices: devices.clone(), ..Grants::default() };
    let granted = Granted { secrets, grants, offline: true, online: false };
    let (target, count) = with_recorded(global, run, granted, &Live::new(None), |host, recorded| {
        let workspace = recorded.inputs.context.get("github").and_then(|github| github["workspace"].as_str());
        let path = plain_path(&Path::new(workspace.unwrap_or("/")).join(path)).unwrap_or("/".into());
        let target = match path.file_name().filter(|_| destination.is_dir()) {
            Some(name) => destination.join(name),
            None => destination.clone(),
        };
        let count = with_files(host, recorded, &path, |files, within| {
            files.metadata(within).map_err(|cause| {
                let left_out = recorded.inputs.left_out.iter().any(|name| Path::new(name) == path);
                let cause = if left_out {
                    "it held a secret, or could not be read".into()
                } else {
                    cause.kind().to_string()
                };
                Error::input(format!("run {} has no {}: {cause}", recorded.record.id, path.display()))
            })?;
            copy(files, within, &target)
        })?;
        Ok((target, count))
    })?;
    let text = format!("Copied {count} file{} to {}", if count == 1 { "" } else { "s" }, target.display());
    // The destination may be standard output.
    if global.json {
        Out::Stdout.json(&json!({"path": target, "files": count}))
    } else {
        Out::Stderr.line(ui::plain(&text))
    }
    Ok(SUCCESS)
}

/// Hands `work` the files that the run left, and the place of `path` among them.
fn with_files<T>(
    host: Host,
    recorded: &Recorded,
    path: &Path,
    work: impl Fn(&Files, &Path) -> Result<T>,
) -> Result<T> {
    let record = &recorded.record;
    if record.is_kept() {
        let lease = host.store.lease()?;
        let kept = KeptFiles::open(&host, &lease, &setup::project()?.root, &record.cell, 0)?;
        let gone =
            || Error::input(format!("the files of run {} are no longer kept in this project", record.id));
        let folders = kept.folders_after(&record.id)?.ok_or_else(gone)?;
        let found = folders.iter().find_map(|(place, files)| Some((files, path.strip_prefix(place).ok()?)));
        let (files, within) = found.ok_or_else(|| {
            Error::with_hint(
                "among kept files, only the home folder and /tmp can be copied from",
                format!("`repro shell --cell {} --keep -- cat FILE` prints any other file", record.cell),
            )
        })?;
        return work(files, within);
    }
    let recorded = recorded.with_failure(host)?;
    if recorded.inputs.failure.is_none() && record.is_replayable {
        host.note(&format!("run {} has kept no files, so it is replayed to make them", record.id));
    }
    recorded.enter(host, None, |mut shell| work(shell.machine.sandbox().files(), path))?
}

/// Copies a file or a folder, and returns the number of files. Links within a folder stay links.
fn copy(files: &Files, source: &Path, target: &Path) -> Result<u64> {
    if !files.metadata(source)?.is_dir() {
        return Ok(copy_file(files, source, target).map(|()| 1)?);
    }
    // Every folder is new, so no link that is there already can lead a write elsewhere.
    if target.symlink_metadata().is_ok() {
        return Err(Error::input(format!("{} is there already", target.display())));
    }
    let mut count = 0;
    let mut pending: Vec<(PathBuf, PathBuf)> = vec![(source.into(), target.into())];
    while let Some((folder, copy)) = pending.pop() {
        fs::create_dir(&copy)?;
        for (name, kind) in files.list(&folder)? {
            let from = folder.join(&name);
            let to = copy.join(&name);
            match kind {
                Kind::Directory => pending.push((from, to)),
                Kind::File => copy_file(files, &from, &to).map(|()| count += 1)?,
                Kind::Link => fs::os::unix::fs::symlink(files.read_link(&from)?, to)?,
                Kind::Other => ui::warning(&format!("{} is left out, since it is no file", from.display())),
            }
        }
    }
    Ok(count)
}

fn copy_file(files: &Files, source: &Path, target: &Path) -> io::Result<()> {
    let mut file = files.open(source)?;
    if target.metadata().is_ok_and(|found| !found.is_file()) {
        return io::copy(&mut file, &mut fs::OpenOptions::new().write(true).open(target)?).map(drop);
    }
    let target = &fs::canonicalize(target).unwrap_or(target.into());
    let new = NewFile::beside(target, file.metadata()?.permissions().mode() & 0o777 | 0o600)?;
    io::copy(&mut file, &mut new.file())?;
    new.persist(target)
}
