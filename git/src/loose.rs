//! Writes git's loose objects without compression.
//!
//! Uncommitted files may hold a secret. Without compression, screening a record finds it and drops only that object.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1};
use fs_err as fs;

/// The most bytes that an uncompressed block of deflate holds.
const BLOCK_BYTES: usize = u16::MAX as usize;
const ZLIB_HEADER: [u8; 2] = [0x78, 0x01];
const ADLER_MODULUS: u64 = 65521;

/// Adds an object to the folder `objects`, and returns its id.
pub fn write(objects: &Path, kind: &str, size: u64, content: impl Read) -> io::Result<String> {
    let header = format!("{kind} {size}\0");
    let mut rest = header.as_bytes().chain(content.take(size));
    let file = tempfile::NamedTempFile::new_in(objects)?;
    let mut out = BufWriter::new(&file);
    let mut hash = Context::new(&SHA1);
    let mut checksum = 1;
    let mut pending = Vec::new();
    out.write_all(&ZLIB_HEADER)?;
    loop {
        rest.by_ref().take((BLOCK_BYTES - pending.len()) as u64).read_to_end(&mut pending)?;
        let is_last = pending.len() < BLOCK_BYTES;
        // A block ends with a line, so that the next block's header does not split a secret.
        let line_end = memchr::memrchr(b'\n', &pending).filter(|_| !is_last);
        let block = &pending[..line_end.map_or(pending.len(), |end| end + 1)];
        let length = block.len() as u16;
        out.write_all(&[is_last.into()])?;
        out.write_all(&length.to_le_bytes())?;
        out.write_all(&(!length).to_le_bytes())?;
        out.write_all(block)?;
        hash.update(block);
        checksum = adler32(checksum, block);
        pending.drain(..usize::from(length));
        if is_last {
            break;
        }
    }
    out.write_all(&checksum.to_be_bytes())?;
    out.flush()?;
    drop(out);

    let id: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let folder = objects.join(&id[..2]);
    fs::create_dir_all(&folder)?;
    file.as_file().set_permissions(std::fs::Permissions::from_mode(0o644))?;
    file.persist(folder.join(&id[2..]))?;
    Ok(id)
}

/// Continues an Adler-32 checksum. One block cannot overflow the sums, so they are reduced only at its end.
fn adler32(checksum: u32, block: &[u8]) -> u32 {
    let mut low = u64::from(checksum & 0xffff);
    let mut high = u64::from(checksum >> 16);
    for byte in block {
        low += u64::from(*byte);
        high += low;
    }
    (((high % ADLER_MODULUS) << 16) | (low % ADLER_MODULUS)) as u32
}

/// Copies a folder of objects into another.
pub fn copy_all(from: &Path, to: &Path) -> io::Result<()> {
    for entry in walkdir::WalkDir::new(from) {
        let entry = entry?;
        let target = to.join(entry.path().strip_prefix(from).map_err(io::Error::other)?);
        if entry.file_type().is_dir() {
            fs::create_dir_all(target)?;
        } else if !target.exists() {
            fs::copy(entry.path(), target)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    #[test]
    fn an_object_inflates_to_its_content_and_shows_each_line_whole() {
        let folder = tempfile::tempdir().unwrap();
        let write = |content: &[u8]| super::write(folder.path(), "blob", content.len() as u64, content);
        assert_eq!(write(b"").unwrap(), "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391");

        let mut random = fastrand::Rng::with_seed(4);
        for (size, longest_line) in [(65_524, 99), (65_523, 99), (300_000, 9_000), (200_000, 200_000)] {
            let mut content: Vec<u8> = (0..size).map(|_| random.u8(11..)).collect();
            for byte in content.iter_mut().step_by(longest_line) {
                *byte = b'\n';
            }
            let id = write(&content).unwrap();
            let stored = std::fs::read(folder.path().join(&id[..2]).join(&id[2..])).unwrap();
            let mut inflated = Vec::new();
            flate2::read::ZlibDecoder::new(&stored[..]).read_to_end(&mut inflated).unwrap();
            assert_eq!(inflated, [format!("blob {size}\0").as_bytes(), &content].concat());
            for line in content.split(|byte| *byte == b'\n').filter(|line| line.len() < 65_535) {
                assert!(memchr::memmem::find(&stored, line).is_some());
            }
        }
    }
}
