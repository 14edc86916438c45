//! An artifact's tree as a zip file, and back.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::PathBuf;

use repro_cache::{Batch, Entry, Node, Result, Screen, Store, Tree};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::tarball::file_entry;
use crate::actions::plain_path;
use crate::withheld::{Collector, Withheld};

/// How many links in a row are followed.
const MAX_LINKS: usize = 40;

/// The files that may hold a secret go to `collector` instead.
pub fn unpack(batch: &Batch, file: &File, screen: &Screen, collector: &Collector) -> Result<Tree> {
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(io::Error::from)?;
    let mut entries = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(io::Error::from)?;
        let (name, is_directory, mode) = (
            member.name().map_err(io::Error::from)?.into_owned(),
            member.is_dir(),
            member.unix_mode().map_or(0o644, |mode| mode as u16 & 0o777),
        );
        let outside = || io::Error::other(format!("`{name}` leads out of the artifact"));
        let path = plain_path(name.trim_start_matches('/').as_ref()).ok_or_else(outside)?;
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
            entries.push(Entry { path, mtime: None, node: Node::Directory { mode: 0o755, opaque: false } });
        }
    }
    Tree::with_parents(entries)
}

/// Clients cannot unpack links, so one that leads to a file of the tree gives a copy of that.
pub fn pack(store: &Store, tree: &Tree, withheld: &Withheld, out: File) -> Result<()> {
    let (mut archive, options) = (
        ZipWriter::new(BufWriter::new(out)),
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored),
    );
    for entry in tree.entries().iter().filter(|entry| !withheld.files.contains_key(&entry.path)) {
        let chain = std::iter::successors(Some(entry), |entry| {
            let Node::Link(target) = &entry.node else { return None };
            tree.get(&plain_path(&entry.path.with_file_name(target))?)
        });
        let (name, file) =
            (entry.path.to_string_lossy(), chain.take(MAX_LINKS).find(|entry| entry.node.object().is_some()));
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
