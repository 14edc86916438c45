//! Makes folders of random files, and describes folders.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use repro_model::Digest;

/// Writes the files with these numbers, a hundred to a folder. Equal seeds give equal content.
pub fn fill(folder: &Path, numbers: impl Iterator<Item = usize>, bytes: usize, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut content = vec![0; bytes];
    for number in numbers {
        let parent = folder.join((number / 100).to_string());
        fs::create_dir_all(&parent).unwrap();
        random.fill(&mut content);
        fs::write(parent.join(number.to_string()), &content).unwrap();
    }
}

/// Lists each path in the folder, with its mode, its mtime, and its content's digest or its link's target.
pub fn snapshot(folder: &Path) -> Vec<(PathBuf, String)> {
    let describe = |entry: walkdir::Result<walkdir::DirEntry>| {
        let entry = entry.unwrap();
        let found = entry.metadata().unwrap();
        let path = entry.into_path();
        let content = found.is_file().then(|| Digest::of_reader(fs::File::open(&path).unwrap()).unwrap());
        let facts = (found.mode(), found.modified().unwrap(), content, fs::read_link(&path).ok());
        (path.strip_prefix(folder).unwrap().into(), format!("{facts:?}"))
    };
    walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().map(describe).collect()
}

/// Waits until the store's scratch folder is empty. A background process clears it after each command.
#[track_caller]
pub fn await_empty_scratch(store: &Path) {
    super::wait_until(|| fs::read_dir(store.join("scratch")).unwrap().count() == 0);
}
