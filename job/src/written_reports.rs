//! Finds the JUnit reports that steps write, wherever they put them and whether or not a later step publishes them.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use repro_core::HOME;
use repro_sandbox::{Files, Kind};

/// No test runner writes its report into one of these, and they can be huge.
const SKIPPED_FOLDERS: [&str; 3] = [".git", "node_modules", "site-packages"];
const MAX_DEPTH: usize = 32;

/// The XML files of the home folder and of `/tmp`, each with what changes when it is written.
#[derive(Default)]
pub struct WrittenReports(HashMap<PathBuf, [i64; 3]>);

impl WrittenReports {
    pub fn new(files: &Files) -> Self {
        let mut found = HashMap::new();
        let mut folders = vec![(PathBuf::from(HOME), 0), (PathBuf::from("/tmp"), 0)];
        while let Some((folder, depth)) = folders.pop() {
            // A process in the background may delete a folder at any time.
            for (name, kind) in files.list(&folder).unwrap_or_default() {
                if kind == Kind::Directory
                    && depth < MAX_DEPTH
                    && !SKIPPED_FOLDERS.iter().any(|it| name == *it)
                {
                    folders.push((folder.join(name), depth + 1));
                } else if kind == Kind::File && name.as_encoded_bytes().ends_with(b".xml") {
                    let path = folder.join(name);
                    let stamp =
                        files.metadata(&path).map(|it| [it.mtime(), it.mtime_nsec(), it.size() as i64]);
                    found.extend(stamp.map(|stamp| (path, stamp)));
                }
            }
        }
        Self(found)
    }

    /// Returns the files that have been written since the last call, in order.
    pub fn take_new(&mut self, files: &Files) -> Vec<PathBuf> {
        let before = std::mem::replace(self, Self::new(files));
        let changed = self.0.iter().filter(|(path, stamp)| before.0.get(*path) != Some(stamp));
        let mut paths: Vec<PathBuf> = changed.map(|(path, _)| path.clone()).collect();
        paths.sort();
        paths
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_new_once_each_time_that_it_is_written() {
        let root = tempfile::tempdir().unwrap();
        let files = Files::under(root.path()).unwrap();
        let write = |path: &str, text: &str| files.write(path.as_ref(), text.as_bytes()).unwrap();
        write("/tmp/old.xml", "");
        let mut reports = WrittenReports::new(&files);
        write("/home/runner/work/out/junit.xml", "");
        write("/tmp/node_modules/fixture.xml", "");
        write("/tmp/notes.txt", "");
        assert_eq!(reports.take_new(&files), [PathBuf::from("/home/runner/work/out/junit.xml")]);
        write("/tmp/old.xml", "longer");
        assert_eq!(reports.take_new(&files), [PathBuf::from("/tmp/old.xml")]);
    }
}
