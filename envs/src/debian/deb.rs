//! Reads `.deb` files.

use std::io::{self, Read, Seek, Write};
use std::path::Path;

use fs_err::File;

/// The directories that are links into `/usr`.
pub const MERGED: &[&str] = &[
    "bin",
    "lib",
    "sbin",
    #[cfg(target_arch = "x86_64")]
    "lib64",
];

/// Writes the package again with its files uncompressed. dpkg decompresses one package at a time,
/// and we can do many at once.
pub fn decompress(package: impl Read, output: &mut File) -> io::Result<()> {
    output.write_all(b"!<arch>\n")?;
    let mut members = ar::Archive::new(io::BufReader::new(package));
    while let Some(member) = members.next_entry() {
        let member = member?;
        let name = String::from_utf8_lossy(member.header().identifier()).into_owned();
        let (name, mut content): (&str, Box<dyn Read>) = match name.as_str() {
            "data.tar.xz" => ("data.tar", Box::new(liblzma::read::XzDecoder::new(member))),
            "data.tar.gz" => ("data.tar", Box::new(flate2::read::GzDecoder::new(member))),
            "data.tar.zst" => ("data.tar", Box::new(zstd::Decoder::new(member)?)),
            other => (other, Box::new(member)),
        };
        // A member's header states its size, so it is written last.
        let start = output.stream_position()?;
        output.write_all(&[0; 60])?;
        let size = io::copy(&mut io::BufReader::with_capacity(256 << 10, &mut content), output)?;
        output.write_all(&b"\n"[..(size % 2) as usize])?;
        let header = format!("{name:<16}{:<12}{:<6}{:<6}{:<8}{size:<10}`\n", 0, 0, 0, 100_644);
        std::os::unix::fs::FileExt::write_all_at(output.file(), header.as_bytes(), start)?;
    }
    Ok(())
}

/// Unpacks the files of a decompressed package into `root`, and runs none of its scripts.
pub fn unpack(package: &Path, root: &Path) -> io::Result<()> {
    let mut members = ar::Archive::new(io::BufReader::new(File::open(package)?));
    while let Some(member) = members.next_entry() {
        let member = member?;
        if member.header().identifier() != b"data.tar" {
            continue;
        }
        let mut files = tar::Archive::new(member);
        files.set_preserve_permissions(true);
        for file in files.entries()? {
            let mut file = file?;
            let path = file.path()?.into_owned();
            if !MERGED.iter().any(|link| path.strip_prefix(".").unwrap_or(&path) == Path::new(link)) {
                file.unpack_in(root)?;
            }
        }
        return Ok(());
    }
    Err(io::Error::other("it holds no files in a known format"))
}
