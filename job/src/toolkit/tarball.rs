//! Stores a compressed tar archive as the files in it, so that they deduplicate.
//!
//! In the tree, `files/N` is the content of the Nth non-empty file. All other bytes of the archive are in one
//! zstd-compressed file, which is named `zstd` or `gzip` after the upload's compression. An upload that is not a
//! compressed tar archive is kept unchanged, as `whole`.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use repro_cache::{Batch, Entry, Error, Node, Result, Store, Tree};
use repro_model::Digest;

const BLOCK: u64 = 512;
const WHOLE: &str = "whole";

fn compression(file: &File) -> Option<&'static str> {
    let mut start = [0; 4];
    file.read_exact_at(&mut start, 0).ok()?;
    match start {
        [0x28, 0xb5, 0x2f, 0xfd] => Some("zstd"),
        [0x1f, 0x8b, ..] => Some("gzip"),
        _ => None,
    }
}

/// Reads the file from its start, and decompresses it if it is zstd or gzip.
pub fn unpacked(mut file: &File) -> io::Result<Box<dyn Read + '_>> {
    file.rewind()?;
    Ok(match compression(file) {
        Some("zstd") => {
            let mut decoder = zstd::Decoder::new(file)?;
            // Clients compress with `--long=30`.
            decoder.window_log_max(30)?;
            Box::new(decoder)
        }
        Some(_) => Box::new(MultiGzDecoder::new(file)),
        None => Box::new(file),
    })
}

pub fn file_entry(path: impl Into<std::path::PathBuf>, mode: u16, (digest, size): (Digest, u64)) -> Entry {
    Entry::new(path, Node::File { mode, size, digest, crc: None })
}

/// Copies a tar archive except for its files' contents. For each non-empty file, it calls `content` with the file's
/// number and size instead.
fn copy_around_contents<R: Read, W: Write>(
    from: &mut R,
    to: &mut W,
    mut content: impl FnMut(usize, u64, &mut R, &mut W) -> Result<()>,
) -> Result<()> {
    let mut block = Vec::new();
    let mut number = 0;
    while from.take(BLOCK).read_to_end(&mut block)? > 0 {
        to.write_all(&block)?;
        let header = (block.len() as u64 == BLOCK).then(|| tar::Header::from_byte_slice(&block));
        let file = header.filter(|header| {
            (header.as_ustar().is_some() || header.as_gnu().is_some()) && header.entry_type().is_file()
        });
        if let Some(size @ 1..) = file.and_then(|header| header.entry_size().ok()) {
            content(number, size, from, to)?;
            // The content is padded to a whole number of blocks.
            io::copy(&mut from.take(size.wrapping_neg() % BLOCK), to)?;
            number += 1;
        }
        block.clear();
    }
    Ok(())
}

/// Stores an upload as a tree, from which [`join`] can rebuild it.
pub fn split(batch: &Batch, mut file: &File, is_tarball: bool) -> Result<Tree> {
    let Some(name) = compression(file).filter(|_| is_tarball) else {
        file.rewind()?;
        return Tree::new(vec![file_entry(WHOLE, 0o644, batch.add(file)?)]);
    };
    let _span = tracing::debug_span!("split_tarball").entered();
    let mut entries = Vec::new();
    let mut rest = zstd::Encoder::new(batch.object(), 3)?;
    copy_around_contents(&mut BufReader::new(unpacked(file)?), &mut rest, |number, size, from, _| {
        entries.push(file_entry(format!("files/{number}"), 0o644, batch.add(from.take(size))?));
        Ok(())
    })?;
    let rest = rest.finish()?.finish()?;
    entries.push(file_entry(name, 0o644, (rest.digest, rest.size)));
    Tree::with_parents(entries)
}

/// Writes an archive that decompresses to exactly the same bytes as the one that [`split`] took.
pub fn join(store: &Store, tree: &Tree, out: impl Write) -> Result<()> {
    let open = |path: &str| {
        let lacking = || Error::InvalidTree(format!("an action's cache entry lacks `{path}`"));
        store.open_checked(tree.object_at(path).ok_or_else(lacking)?.0)
    };
    let fill = |name, mut out: &mut dyn Write| {
        copy_around_contents(&mut zstd::Decoder::new(open(name)?)?, &mut out, |number, _, _, to| {
            io::copy(&mut open(&format!("files/{number}"))?, to)?;
            Ok(())
        })
    };
    let mut out = BufWriter::new(out);
    // The client expects its own format, but the archive never leaves this machine, so speed matters more than size.
    if tree.object_at("zstd").is_some() {
        let mut encoder = zstd::Encoder::new(&mut out, -1)?;
        fill("zstd", &mut encoder)?;
        encoder.finish()?;
    } else if tree.object_at("gzip").is_some() {
        let mut encoder = GzEncoder::new(&mut out, Compression::none());
        fill("gzip", &mut encoder)?;
        encoder.finish()?;
    } else {
        io::copy(&mut open(WHOLE)?, &mut out)?;
    }
    Ok(out.flush()?)
}

#[cfg(test)]
mod tests {
    use repro_cache::Content;

    use super::*;

    #[test]
    fn any_archive_comes_back_as_it_was_however_it_is_cut() {
        let home = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(7);
        let store = Store::open(home.path()).unwrap();
        let lease = store.lease().unwrap();
        for round in 0..20 {
            let mut archive = tar::Builder::new(Vec::new());
            for number in 0..random.usize(1..6) {
                let content: Vec<u8> =
                    (0..*random.choice(&[0, 1, 512, 700]).unwrap()).map(|_| random.u8(..)).collect();
                let mut header = tar::Header::new_gnu();
                header.set_size(content.len() as u64);
                archive.append_data(&mut header, "n".repeat(1 + 60 * number), content.as_slice()).unwrap();
            }
            let mut bytes = archive.into_inner().unwrap();
            bytes.truncate(if round % 2 == 0 { bytes.len() } else { random.usize(..bytes.len()) });
            let packed = tempfile::tempfile().unwrap();
            let back = tempfile::tempfile().unwrap();
            zstd::stream::copy_encode(bytes.as_slice(), &packed, 1).unwrap();
            let batch = lease.batch().unwrap();
            let tree = split(&batch, &packed, true).unwrap();
            let digest = batch.add_tree(&tree).unwrap();
            batch.commit(Content::Tree(digest)).unwrap();
            join(&store, &tree, back.try_clone().unwrap()).unwrap();
            let mut again = Vec::new();
            unpacked(&back).unwrap().read_to_end(&mut again).unwrap();
            assert!(again == bytes, "round {round}");
        }
    }
}
