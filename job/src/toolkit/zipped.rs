//! Converts between an artifact's tree and a zip file.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::PathBuf;

use repro_builtins::{Collector, Withheld};
use repro_cache::{Batch, Entry, Node, Result, Screen, Store, Tree};
use repro_core::plain_path;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::tarball::file_entry;

/// How many links in a row are followed.
const MAX_LINKS: usize = 40;

/// Stores the files of a zip file as a tree. Files that may hold a secret go to `collector` instead.
pub fn unpack(batch: &Batch, file: &File, screen: &Screen, collector: &Collector) -> Result<Tree> {
    let _span = tracing::debug_span!("unpack_zip").entered();
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(io::Error::from)?;
    let mut entries = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(io::Error::from)?;
        let name = member.name().map_err(io::Error::from)?.into_owned();
        let is_directory = member.is_dir();
        let mode = member.unix_mode().map_or(0o644, |mode| mode as u16 & 0o777);
        let outside = || io::Error::other(format!("`{name}` leads out of the artifact"));
        let path = plain_path(name.trim_start_matches('/').as_ref()).ok_or_else(outside)?;
        // Screening consumes the member's reader, so each branch opens the member again.
        if screen.may_be_within(member, &()) || screen.finds(&name) {
            if !is_directory {
                collector.add(&path, &mut archive.by_index(index).map_err(io::Error::from)?)?;
            }
        } else if !is_directory {
            entries.push(file_entry(
                path,
                mode,
                batch.add(archive.by_index(index).map_err(io::Error::from)?)?,
            ));
        } else if path != PathBuf::new() {
            entries.push(Entry::new(path, Node::Directory { mode: 0o755, opaque: false }));
        }
    }
    Tree::with_parents(entries)
}

/// Writes an artifact as a zip file. Clients cannot unpack links, so a link to a file of the tree becomes a copy of
/// that file.
pub fn pack(store: &Store, tree: &Tree, withheld: &Withheld, out: impl Write + Seek) -> Result<()> {
    let mut archive = ZipWriter::new(BufWriter::new(out));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for entry in tree.entries().iter().filter(|entry| !withheld.files.contains_key(&entry.path)) {
        let chain = std::iter::successors(Some(entry), |entry| {
            let Node::Link(target) = &entry.node else { return None };
            tree.get(&plain_path(&entry.path.with_file_name(target))?)
        });
        let name = entry.path.to_string_lossy();
        let file = chain.take(MAX_LINKS).find(|entry| entry.node.object().is_some());
        match &file.unwrap_or(entry).node {
            Node::File { mode, size, digest, .. } => {
                let options = options.unix_permissions((*mode).into()).large_file(*size >= u32::MAX.into());
                archive.start_file(name, options).map_err(io::Error::from)?;
                io::copy(&mut store.open_checked(*digest)?, &mut archive)?;
            }
            Node::Link(target) => {
                archive.add_symlink(name, target.to_string_lossy(), options).map_err(io::Error::from)?
            }
            Node::Directory { .. } => archive.add_directory(name, options).map_err(io::Error::from)?,
            Node::Deleted => {}
        }
    }
    for (path, content) in &withheld.files {
        let options = options.large_file(content.size >= u32::MAX.into());
        archive.start_file(path.to_string_lossy(), options).map_err(io::Error::from)?;
        io::copy(&mut content.clone(), &mut archive)?;
    }
    Ok(archive.finish().map_err(io::Error::from)?.flush()?)
}
