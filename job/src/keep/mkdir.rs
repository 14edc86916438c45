//! Keeps a step's plain `mkdir build` from failing because its last run made that folder.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use repro_core::Result;
use repro_envs::RuntimeOverlay;
use repro_sandbox::{Bind, Files};

/// This comes before `/usr/bin` on every `PATH`, so no variable has to change.
const PROGRAM: &str = "/usr/local/bin/mkdir";
/// The program lists here the folders that it has `made` in this run, and reads those of `earlier` runs.
const NOTES: &str = "/run/repro/folders";
const MAX_NOTES_BYTES: u64 = 16 << 20;

/// Adds the program, and returns the mount of its notes, which lie in the folder `notes`.
pub fn install(overlay: &mut RuntimeOverlay, notes: &Path) -> Result<Bind> {
    overlay.write_program(PROGRAM, include_str!("files/mkdir.sh").replace("@NOTES@", NOTES))?;
    let files = Files::under(notes)?;
    let lists =
        ["earlier", "made"].map(|name| files.read(name.as_ref(), MAX_NOTES_BYTES).unwrap_or_default());
    let lines: BTreeSet<&[u8]> =
        lists.iter().flat_map(|list| list.split_inclusive(|byte| *byte == b'\n')).collect();
    files.write("earlier".as_ref(), &Vec::from_iter(lines).concat())?;
    files.write("made".as_ref(), b"")?;
    // Any user of the sandbox may make a folder.
    files.open("made".as_ref())?.set_permissions(Permissions::from_mode(0o666))?;
    Ok(Bind::new(notes, NOTES, true))
}
