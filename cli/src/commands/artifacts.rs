//! `repro artifacts`

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use repro_builtins::lacking_files;
use repro_cache::{Artifact, Entry, Lease, Node, Stamps, Target, Tree, size};
use repro_core::{Error, Result, new_place};
use repro_model::Digest;
use repro_sandbox::Files;

use crate::args::{Artifacts, Global};
use crate::failure::{Exit, SUCCESS};
use crate::progress::Gauge;
use crate::ui::{self, Out, plain};
use crate::{history, settings};

/// How many files a message names.
const LISTED: usize = 20;

pub fn run(global: &Global, arguments: &Artifacts) -> Exit {
    let store = settings::store()?;
    let run = history::find(global, &store, &arguments.run)?;
    let lease = store.lease()?;
    let (artifacts, others): (Vec<_>, Vec<_>) = lease
        .artifacts_of(&run)?
        .into_iter()
        .partition(|artifact| arguments.name.as_ref().is_none_or(|name| artifact.name == *name));
    let is_gone = |name: &&String| !artifacts.iter().chain(&others).any(|artifact| artifact.name == **name);
    for name in run.artifacts.keys().filter(is_gone) {
        ui::note(&format!("the artifact `{name}` has expired, or was evicted"));
    }
    if let Some(name) = arguments.name.as_ref().filter(|_| artifacts.is_empty()) {
        let message = format!("run {} has no artifact `{name}`", run.id);
        return Err(Error::with_hint(message, format!("`repro artifacts {}` lists them", run.id)).into());
    }
    for artifact in &artifacts {
        let lacking = repro_model::first_of(LISTED, lacking_files(&lease, &run.build, artifact)?.iter());
        if !lacking.is_empty() {
            ui::warning(&format!(
                "the artifact `{}` lacks what held a secret: {}",
                artifact.name,
                lacking.join(", ")
            ));
        }
    }
    if let Some(folder) = &arguments.output {
        extract(&lease, &artifacts, folder, arguments.force)?;
    }

    let row = |Artifact { name, totals, tree, expires, .. }: &Artifact| {
        vec![
            plain(name),
            totals.files.to_string(),
            size(totals.bytes),
            expires.map(ui::moment).unwrap_or_default(),
            tree.to_string(),
        ]
    };
    if global.json {
        Out::Stdout.json(&artifacts);
    } else if artifacts.is_empty() {
        ui::note(&format!("run {} has no artifacts", run.id));
    } else {
        Out::Stdout.line(ui::titled_table(
            &["NAME", "FILES", "SIZE", "EXPIRES", "DIGEST"],
            artifacts.iter().map(row),
        ));
    }
    Ok(SUCCESS)
}

/// Writes all of the artifacts, or nothing.
fn extract(lease: &Lease, artifacts: &[Artifact], folder: &Path, force: bool) -> Result<()> {
    let mut all = Tree::default();
    for artifact in artifacts {
        // A bundle may give an artifact any name, so parts such as `..` are dropped.
        let parts =
            Path::new(&artifact.name).components().filter(|part| matches!(part, Component::Normal(_)));
        all =
            all.overlaid(lease.store().read_tree(artifact.tree)?.moved_into(&parts.collect::<PathBuf>())?)?;
    }
    let mut in_the_way: Vec<&Path> = Vec::new();
    for entry in all.entries() {
        let is_below = in_the_way.last().is_some_and(|last| entry.path.starts_with(last));
        if !force && !is_below && would_replace(entry, &folder.join(&entry.path))? {
            in_the_way.push(&entry.path);
        }
    }
    if !in_the_way.is_empty() {
        let shown = in_the_way.iter().map(|path| folder.join(path).display().to_string());
        let lines = repro_model::first_of(LISTED, shown).join("\n  ");
        return Err(Error::with_hint(
            format!("nothing was extracted, since it would replace:\n  {lines}"),
            "choose another folder, or pass --force",
        ));
    }
    fs_err::create_dir_all(folder)?;
    let files = Files::under(folder)?;
    let place = new_place(&files, "".as_ref(), true)?;
    let target = Target { top: PathBuf::new(), place };
    lease.restore(&all, &[target], &Stamps::default(), &Gauge::new("Extracting")?)?;
    Ok(())
}

/// Whether something other than the entry lies at `path`.
fn would_replace(entry: &Entry, path: &Path) -> io::Result<bool> {
    let found = match fs_err::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        found => found?,
    };
    Ok(match &entry.node {
        Node::Directory { .. } => !found.is_dir(),
        Node::File { mode, size, digest, .. } => {
            !found.is_file()
                || found.len() != *size
                || found.mode() & 0o7777 != u32::from(*mode)
                || Digest::of_reader(fs_err::File::open(path)?)?.0 != *digest
        }
        Node::Link(target) => fs_err::read_link(path).ok().as_ref() != Some(target),
        Node::Deleted => false,
    })
}
