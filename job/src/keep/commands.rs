//! Lets `mkdir build` and `cp -r src stage` do what they would among fresh files, although their last run made those folders.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use repro_core::Result;
use repro_envs::RuntimeOverlay;
use repro_sandbox::{Bind, Files};

/// Their folder comes before `/usr/bin` on every `PATH`, so no variable has to change.
const PROGRAMS: [(&str, &str); 3] = [
    ("/usr/local/bin/mkdir", include_str!("files/mkdir.sh")),
    ("/usr/local/bin/cp", include_str!("files/copy.sh")),
    ("/usr/local/bin/mv", include_str!("files/copy.sh")),
];
/// The programs list here the folders that they have `made` in this run, and read those of `earlier` runs.
const NOTES: &str = "/run/repro/folders";
const MAX_NOTES_BYTES: u64 = 16 << 20;

/// Adds the programs, and returns the mount of their notes, which lie in the folder `notes`.
pub fn install(overlay: &mut RuntimeOverlay, notes: &Path) -> Result<Bind> {
    for (path, script) in PROGRAMS {
        overlay.write_program(path, script.replace("@NOTES@", NOTES))?;
    }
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
