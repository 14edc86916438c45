//! Where a runner keeps things inside the sandbox, and helpers for paths.

use std::io;
use std::path::{Component, Path, PathBuf};

pub const HOME: &str = "/home/runner";
/// The home folder as a container's steps name it. It is a link to [`HOME`].
pub const CONTAINER_HOME: &str = "/github/home";
/// The folder that `XDG_RUNTIME_DIR` names.
pub const RUNTIME_FOLDER: &str = "/run/user/1001";
pub const TEMP: &str = "/home/runner/work/_temp";
pub const EVENT_PATH: &str = "/home/runner/work/_temp/_github_workflow/event.json";
/// The folder with the files of the actions that a job uses.
pub const ACTIONS: &str = "/home/runner/work/_actions";

/// Resolves `.` and `..` without looking at the disk. Returns `None` if the path leads above its start.
pub fn plain_path(path: &Path) -> Option<PathBuf> {
    path.components().try_fold(PathBuf::new(), |mut plain, part| match part {
        Component::ParentDir => plain.pop().then_some(plain),
        Component::CurDir => Some(plain),
        _ => Some(plain.join(part)),
    })
}

/// Turns the error for a missing file into `None`.
pub fn absent_as_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}
