//! The file that stands at a command's path until its tool is there.

use std::io::Read;
use std::path::Path;

use repro_sandbox::{Files, TOOL};

/// Returns the text of the stub at `path`. It is all in the line for the kernel, so nothing reads the file after
/// that, when the real program may have replaced it.
pub fn stub(tool: &str, path: &str) -> String {
    format!("#!{TOOL} {path} {tool}\n")
}

pub fn is_stub(files: &Files, path: &Path) -> bool {
    let start = format!("#!{TOOL} ");
    let mut found = vec![0; start.len()];
    files.open(path).and_then(|mut file| file.read_exact(&mut found)).is_ok() && found == start.as_bytes()
}
