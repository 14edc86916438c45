//! Makes the places in compilers' errors and in tracebacks point into the working tree, so that a terminal can open them.

use std::borrow::Cow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};
use repro_core::plain_path;
use repro_git::Project;

/// A path with a line's number behind it, as gcc, Python and nvcc write that. It starts with a workspace, with the folder
/// of installed packages, or with the way out of a build folder. Before it stands a space, a quote or a colour.
const PLACE: &str = r#"(?x-u)
    (?<before> ^ | [\s"'(\[] | \x1b\[[0-9;]*[mK] )
    (?<start> (?: /home/runner/work | /__w ) / [^/\s]+ / [^/\s]+ / | /github/workspace/
        | (?<installed> / [^\s":]+ / (?: site | dist ) -packages/ ) | (?: \.\./ )+ )
    (?<path> [^":(\x00-\x1f]+ )
    (?<line> (?: \x1b\[[0-9;]*[mK] )* (?: : | \( | " (?: \x1b\[[0-9;]*[mK] )* ,\x20line\x20 ) (?: \x1b\[[0-9;]*[mK] )* [0-9] )"#;

static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new(PLACE).expect("a test has compiled it"));
static ROOT: LazyLock<Option<PathBuf>> = LazyLock::new(|| Some(Project::find(".".as_ref()).ok()?.root));

/// Rewrites the places that are files of the user's project. All else stays as it is.
pub fn localised(output: &[u8]) -> Cow<'_, [u8]> {
    rewritten(output, |path| ROOT.as_ref().map(|root| root.join(path)).filter(|found| found.is_file()))
}

fn rewritten(output: &[u8], find: impl Fn(&Path) -> Option<PathBuf>) -> Cow<'_, [u8]> {
    PATTERN.replace_all(output, |place: &Captures| {
        let found = plain_path(std::ffi::OsStr::from_bytes(&place["path"]).as_ref()).and_then(|path| {
            let other = match place.name("installed") {
                Some(_) => Some(Path::new("src").join(&path)),
                // The job may check the project out into a folder of the workspace.
                None => Some(path.iter().skip(1).collect()).filter(|_| path.iter().count() > 2),
            };
            [Some(path), other]
                .into_iter()
                .flatten()
                .filter(|path| path.is_relative())
                .find_map(|path| find(&path))
        });
        match found {
            Some(found) => [&place["before"], found.as_os_str().as_bytes(), &place["line"]].concat(),
            None => place[0].to_vec(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_places_in_the_projects_own_files_are_rewritten() {
        let files = ["src/a.cu", "src/my app/b.py", "CMakeLists.txt"].map(Path::new);
        let find = |path: &Path| files.contains(&path).then(|| Path::new("/me").join(path));
        let cases = [
            ("@/src/a.cu:3:5: error", "/me/src/a.cu:3:5: error"),
            ("\x1b[01m\x1b[K@/build/../src/a.cu:3:\x1b[m", "\x1b[01m\x1b[K/me/src/a.cu:3:\x1b[m"),
            ("x\n@/src/a.cu(12): error", "x\n/me/src/a.cu(12): error"),
            ("In file included from ../../src/a.cu:1,", "In file included from /me/src/a.cu:1,"),
            ("  File \"@/inner/src/my app/b.py\", line 7", "  File \"/me/src/my app/b.py\", line 7"),
            ("/opt/lib/site-packages/my app/b.py:7: in f", "/me/src/my app/b.py:7: in f"),
            ("@/build/CMakeLists.txt:1", "@/build/CMakeLists.txt:1"),
            ("@/../../src/a.cu:1", "@/../../src/a.cu:1"),
            ("cd @/src/a.cu", "cd @/src/a.cu"),
        ];
        for (output, expected) in cases {
            let [output, expected] =
                [output, expected].map(|text| text.replace('@', "/home/runner/work/app/app"));
            assert_eq!(String::from_utf8_lossy(&rewritten(output.as_bytes(), find)), expected);
        }
    }
}
