//! Whole logs, and artifacts. A browser shows a log as plain text, and saves an artifact.

use std::io::{self, Read, Write};

use axum::extract::{Path, Query};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::IntoResponse;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use repro_cache::{Entry, LAYER_MTIME, Node, Tree};
use serde::Deserialize;
use tar::EntryType;

use crate::http::{Caller, streamed};
use crate::step_log::write_plain;
use crate::{Error, Result};

/// Runs `find` on the papers of a run, and hands the caller back with the result.
async fn among_papers<T: Send + 'static>(
    caller: Caller,
    id: String,
    find: impl FnOnce(&Caller, &Tree) -> Result<Option<T>> + Send + 'static,
) -> Result<(T, Caller)> {
    let look = move |caller: Caller| {
        caller.project.sync()?;
        let found = find(&caller, &caller.project.tree(caller.run(&id)?.1.tree)?)?;
        Ok((found.ok_or_else(|| Error::NotFound("the run has no such log or artifact".into()))?, caller))
    };
    caller.heavy(look).await
}

#[derive(Deserialize)]
pub struct Form {
    /// If it is given, the log comes without escapes.
    plain: Option<String>,
}

pub async fn log(
    caller: Caller,
    Path((_, id, step)): Path<(String, String, usize)>,
    Query(Form { plain }): Query<Form>,
) -> Result<impl IntoResponse> {
    let ((digest, _), caller) =
        among_papers(caller, id, move |_, papers| Ok(papers.object_at(&format!("logs/{step}")))).await?;
    let write = move |caller: &Caller, out: &mut dyn Write| {
        caller.project.stream_from(digest, 0, |log| match plain {
            Some(_) => write_plain(log, out),
            None => io::copy(log, out).map(drop),
        })
    };
    Ok(([(CONTENT_TYPE, "text/plain; charset=utf-8")], streamed(caller, write).await))
}

pub async fn artifact(
    caller: Caller,
    Path((_, id, name)): Path<(String, String, String)>,
) -> Result<impl IntoResponse> {
    let disposition =
        format!("attachment; filename*=UTF-8''{}.tar", utf8_percent_encode(&name, NON_ALPHANUMERIC));
    let find = move |caller: &Caller, papers: &Tree| {
        Ok(caller.project.record(papers)?.0.artifacts.get(&name).copied())
    };
    let (tree, caller) = among_papers(caller, id, find).await?;
    let write = move |caller: &Caller, out: &mut dyn Write| {
        let tree = caller.project.tree(tree)?;
        caller
            .project
            .stream(tree.objects().map(|(digest, _)| digest), |contents| Ok(write_tar(&tree, contents, out)?))
    };
    let headers = [(CONTENT_TYPE, "application/x-tar".into()), (CONTENT_DISPOSITION, disposition)];
    Ok((headers, streamed(caller, write).await))
}

/// Writes `tree` as a tar archive. `contents` must yield the tree's files, one after the other.
fn write_tar(tree: &Tree, contents: &mut dyn Read, out: &mut dyn Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    for Entry { path, node, .. } in tree.entries() {
        let (kind, mode, size) = match *node {
            Node::File { mode, size, .. } => (EntryType::Regular, mode, size),
            Node::Directory { mode, .. } => (EntryType::Directory, mode, 0),
            Node::Link(_) => (EntryType::Symlink, 0o777, 0),
            Node::Deleted => continue,
        };
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(u32::from(mode) & 0o777);
        header.set_size(size);
        header.set_mtime(LAYER_MTIME.seconds.cast_unsigned());
        match node {
            Node::Link(target) => archive.append_link(&mut header, path, target)?,
            _ => archive.append_data(&mut header, path, contents.take(size))?,
        }
    }
    archive.finish()
}
