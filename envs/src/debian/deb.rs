//! Reads `.deb` files.

use std::io::{self, Read, Seek, Write};
use std::path::Path;

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use rayon::prelude::*;
use repro_cache::Store;
use repro_model::Package;

use crate::compression::decompressed;
use crate::{Error, Result, Session};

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
fn decompress(package: impl Read, output: &mut File) -> io::Result<()> {
    output.write_all(b"!<arch>\n")?;
    let mut members = ar::Archive::new(io::BufReader::new(package));
    while let Some(member) = members.next_entry() {
        let member = member?;
        let name = String::from_utf8_lossy(member.header().identifier()).into_owned();
        let (name, mut content) = decoded(&name, member)?;
        // A member's header states its size, so it is written last.
        let start = output.stream_position()?;
        output.write_all(&[0; 60])?;
        let size = io::copy(&mut io::BufReader::with_capacity(256 << 10, &mut content), output)?;
        // `ar` pads each member to an even length.
        output.write_all(&b"\n"[..(size % 2) as usize])?;
        let header = format!("{name:<16}{:<12}{:<6}{:<6}{:<8}{size:<10}`\n", 0, 0, 0, 100_644);
        output.write_all_at(header.as_bytes(), start)?;
    }
    Ok(())
}

/// Returns the file's name without its compression suffix, and its decompressed content.
pub fn decoded<'a, 'r>(name: &'a str, file: impl Read + 'r) -> io::Result<(&'a str, Box<dyn Read + 'r>)> {
    let stem = [".xz", ".gz", ".zst"].iter().find_map(|suffix| name.strip_suffix(suffix));
    Ok((stem.unwrap_or(name), decompressed(io::BufReader::new(file))?))
}

/// Builds the package's entry for a `Packages` list from its own control file.
pub fn stanza(store: &Store, package: &Package) -> Result<String> {
    let control = control(store.open_object(package.sha256)?);
    let control = control.map_err(|cause| Error::Unpack { package: package.name.clone(), cause })?;
    Ok(format!(
        "{}\nFilename: {}\nSize: {}\nSHA256: {}\n\n",
        control.trim_end(),
        package.file,
        package.size,
        package.sha256.hex()
    ))
}

fn control(package: impl Read) -> io::Result<String> {
    let mut members = ar::Archive::new(io::BufReader::new(package));
    while let Some(member) = members.next_entry() {
        let member = member?;
        let name = String::from_utf8_lossy(member.header().identifier()).into_owned();
        if name.starts_with("control.tar") {
            for file in tar::Archive::new(decoded(&name, member)?.1).entries()? {
                let file = file?;
                if file.path()?.ends_with("control") {
                    return io::read_to_string(file.take(1 << 20));
                }
            }
        }
    }
    Err(io::Error::other("it has no control file"))
}

/// Writes each package, decompressed, to `folder/NAME.deb`.
pub fn write_all(session: &Session, packages: &[Package], folder: &Path) -> Result<()> {
    fs_err::create_dir_all(folder)?;
    packages.par_iter().with_max_len(1).try_for_each(|package| {
        session.check_interrupt()?;
        let mut output = File::create_new(folder.join(format!("{}.deb", package.name)))?;
        decompress(session.lease.store().open_object(package.sha256)?, &mut output)
            .map_err(|cause| Error::Unpack { package: package.name.clone(), cause })
    })
}

/// Fills the new `folder` with links to the files that [`write_all`] wrote to `written`, named as in apt's cache.
pub fn link_as_cached(packages: &[Package], written: &Path, folder: &Path) -> io::Result<()> {
    fs_err::create_dir(folder)?;
    for package @ Package { name, version, .. } in packages {
        // An archive's file names end with the architecture, and lack the version's epoch.
        let ending = package.file_name().rsplit('_').next().unwrap_or_default();
        let cached = format!("{name}_{version}_{ending}").replace(':', "%3a");
        fs_err::os::unix::fs::symlink(written.join(format!("{name}.deb")), folder.join(cached))?;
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
            // A package's own `./bin` and the like must not replace the links into `/usr`.
            if !MERGED.iter().any(|link| path.strip_prefix(".").unwrap_or(&path) == Path::new(link)) {
                file.unpack_in(root)?;
            }
        }
        return Ok(());
    }
    Err(io::Error::other("it holds no files in a known format"))
}
