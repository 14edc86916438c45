//! Saving and restoring 1 GB in 30,000 files, beside the archive that `actions/cache` makes.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::measure::{Sample, compare, once};
use crate::{repro, scale};

pub const FILES: usize = 30_000;
/// What `actions/cache` runs.
const PACK: &str = "--posix -cf ../cache.tzst --use-compress-program zstdmt out";
const UNPACK: &str = "-xf ../cache.tzst --use-compress-program unzstd";

/// Sizes run from 1 kB to 1 MB, mostly small. The content compresses about threefold, as object files do.
pub fn write(folder: &Path, numbers: impl Iterator<Item = usize>, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let words: Vec<[u8; 8]> = (0..4096).map(|_| random.u64(..).to_le_bytes()).collect();
    for number in numbers {
        let bytes = match number % 97 {
            0 => 1_000_000,
            1..10 => 180_000,
            rest => rest * 140,
        };
        let content: Vec<u8> = (0..bytes / 8).flat_map(|_| words[random.usize(..words.len())]).collect();
        let parent = folder.join(format!("out/{}", number / 50));
        fs::create_dir_all(&parent)
            .and_then(|()| fs::write(parent.join(number.to_string()), content))
            .unwrap();
    }
}

pub fn run() {
    let (scratch, files) = (tempfile::tempdir().unwrap(), FILES * scale());
    let work = &scratch.path().join("work");
    write(work, 0..files, 0);
    let counter = std::cell::Cell::new(0);
    let next = || counter.replace(counter.get() + 1);
    // Deleting slows the next contender, so it waits for the end unless room is short. None waits for another's writes.
    let set_aside = |path: &str| match scale() {
        1 => fs::rename(scratch.path().join(path), scratch.path().join(next().to_string())).ok(),
        _ => repro_cache::remove_all(&scratch.path().join(path)).ok(),
    };
    let time = |command: &mut Command, expected: &str| -> Sample {
        rustix::fs::sync();
        once(command.current_dir(work).env("REPRO_HOME", scratch.path().join("store")), 0, expected)
    };
    let tar = |arguments: &str| time(Command::new("tar").args(arguments.split(' ')), "");
    let ours = |arguments: &str| repro(work, &format!("cache {arguments} out"));

    let mut first = || {
        set_aside("store");
        time(&mut ours("save --key first"), &format!("{files} hashed"))
    };
    let title = format!("Save {} GB in {files} files", scale());
    compare(&title, 5, &mut [("tar and zstd", &mut || tar(PACK)), ("`repro cache save`", &mut first)]);

    let mut again = || {
        write(work, (0..files).step_by(100), next() + 1);
        time(&mut ours(&format!("save --key {}", next())), &format!(" {} hashed", files / 100))
    };
    compare(
        "Save them after 1% changed",
        5,
        &mut [("tar and zstd", &mut || tar(PACK)), ("`repro cache save`", &mut again)],
    );

    let afresh = |restore: &dyn Fn() -> Sample| {
        set_aside("work/out");
        let sample = restore();
        assert_eq!(walkdir::WalkDir::new(work.join("out")).min_depth(2).into_iter().count(), files);
        sample
    };
    let mut peer = || afresh(&|| tar(UNPACK));
    // With no spare made, each restore is a first one.
    let mut restore =
        || afresh(&|| time(ours("restore --key first").env("REPRO_NO_BACKGROUND", "1"), "Cache hit"));
    compare("Restore them", 5, &mut [("tar and zstd", &mut peer), ("`repro cache restore`", &mut restore)]);
    let mut later = || afresh(&|| time(&mut ours("restore --key first"), "Cache hit"));
    later();
    compare(
        "Restore them in a later run",
        3,
        &mut [("tar and zstd", &mut peer), ("`repro cache restore`", &mut later)],
    );
}
