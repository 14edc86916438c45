//! Packs and unpacks tar archives. This runs inside a sandbox, so no name in an archive can lead to the host.

use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use fs_err as fs;
use repro_sandbox::{Command, ROOT};

use crate::fault::{Fault, Outcome};
use crate::process::{SharedSandbox, Stream};

pub const ROLE: &str = "__archive";
/// Takes a path and its name in the archive. The name `.` asks for what a folder holds.
pub const PACK: &str = "pack";
/// Packs the root filesystem, without what is mounted on it.
pub const PACK_ROOT: &str = "pack-root";
/// Takes a folder.
pub const UNPACK: &str = "unpack";
/// Does the same, but leaves out the owners.
pub const UNPACK_FILES: &str = "unpack-files";

/// Runs one of the verbs above in the sandbox.
pub fn run_in(
    sandbox: &SharedSandbox,
    words: &[&str],
    input: &mut dyn io::Read,
    output: &mut dyn Write,
) -> Outcome {
    let mut arguments = sandbox.lock().helper(ROLE)?;
    arguments.extend(words.iter().map(|word| (*word).into()));
    let command = Command { arguments, directory: "/".into(), user: Some(ROOT), ..Command::default() };
    let child = sandbox.spawn(&command, true)?;
    // If the helper stops reading, it has a better complaint. While it reads, it prints nothing.
    let sent = child.input.map_or(Ok(0), |mut pipe| io::copy(input, &mut pipe)).map(drop);
    let sent =
        sent.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) });
    let mut complaint = Vec::new();
    let is_gone = std::cell::Cell::new(false);
    child.outputs.pump(
        |_| is_gone.get(),
        |stream, bytes| match stream {
            Stream::Output => is_gone.set(output.write_all(bytes).is_err()),
            Stream::Errors => complaint.extend(bytes.iter().take(4096_usize.saturating_sub(complaint.len()))),
        },
    );
    let code = sandbox.wait(child.process).code();
    sent?;
    if code == 0 {
        Ok(())
    } else {
        Err(Fault::failed(format!(
            "the archive cannot be copied: {}",
            String::from_utf8_lossy(&complaint).trim()
        )))
    }
}

pub fn run(arguments: &[String]) -> io::Result<()> {
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [PACK, path, name] => pack(walkdir::WalkDir::new(path), path.as_ref(), name.as_ref()),
        [PACK_ROOT] => pack(walkdir::WalkDir::new("/").same_file_system(true), "/".as_ref(), "".as_ref()),
        [verb @ (UNPACK | UNPACK_FILES), folder] => {
            let mut archive = tar::Archive::new(repro_envs::decompressed(io::stdin().lock())?);
            archive.set_preserve_permissions(true);
            archive.set_preserve_ownerships(verb == UNPACK);
            archive.unpack(folder)
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

fn pack(walk: walkdir::WalkDir, path: &Path, name: &Path) -> io::Result<()> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(
        64 << 10,
        fs::File::from_parts(rustix::io::dup(io::stdout())?.into(), "standard output"),
    ));
    archive.follow_symlinks(false);
    archive.sparse(false);
    for entry in walk.follow_root_links(false).sort_by_file_name() {
        let entry = entry?;
        let shown = repro_cache::joined(name, entry.path().strip_prefix(path).unwrap_or(entry.path()));
        if shown.as_os_str().is_empty() || entry.file_type().is_socket() {
            continue;
        } else if name == "." {
            // Docker's command renames the `./` in front of each name, which the `tar` crate would leave out.
            archive.append_pax_extensions([("path", shown.as_os_str().as_encoded_bytes())])?;
            archive.append_path_with_name(entry.path(), "entry")?;
        } else {
            archive.append_path_with_name(entry.path(), shown)?;
        }
    }
    archive.into_inner()?.flush()
}
