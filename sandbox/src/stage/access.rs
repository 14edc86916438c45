//! Asks the kernel what `runner` may do. The init's real uid is `runner`'s, and `access` judges by that alone.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::Access as Mode;
use rustix::io::Errno;
use walkdir::WalkDir;

use crate::Access;

/// Describes the first thing that `runner` would be refused.
pub fn first_refusal(access: Access, paths: &[PathBuf]) -> Option<String> {
    paths.iter().find_map(|path| match access {
        Access::Read => refusal(path, Mode::READ_OK),
        Access::Create => {
            refusal(path.ancestors().find(|above| above.is_dir())?, Mode::WRITE_OK | Mode::EXEC_OK)
        }
        Access::Empty => {
            let has_entries = |folder: &Path| folder.read_dir().is_ok_and(|mut all| all.next().is_some());
            let mut entries = WalkDir::new(path).into_iter().flatten();
            entries.find_map(|entry| {
                let is_full = entry.file_type().is_dir() && has_entries(entry.path());
                is_full.then(|| refusal(entry.path(), Mode::WRITE_OK | Mode::EXEC_OK))?
            })
        }
    })
}

fn refusal(path: &Path, mode: Mode) -> Option<String> {
    let error =
        rustix::fs::access(path, mode).err().filter(|error| [Errno::ACCESS, Errno::ROFS].contains(error))?;
    Some(format!("{}: {}", path.display(), io::Error::from(error)))
}
