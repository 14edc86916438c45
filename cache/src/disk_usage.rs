//! How much of the disk files take.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Estimates how much of the disk a file of this size takes.
pub(crate) fn allocated_size(size: u64) -> u64 {
    size.next_multiple_of(4096)
}

/// Measures how much of the disk the files in a folder take.
pub fn folder_size(folder: &Path) -> u64 {
    size_of(folder, |_| true)
}

/// Does the same for a checkout, without the files that are links to objects.
pub(crate) fn unshared_size(folder: &Path) -> u64 {
    size_of(folder, |found| found.is_dir() || found.nlink() == 1)
}

fn size_of(folder: &Path, counts: fn(&Metadata) -> bool) -> u64 {
    let entries = walkdir::WalkDir::new(folder).min_depth(1).into_iter().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).filter(counts).map(|found| found.blocks() * 512).sum()
}
