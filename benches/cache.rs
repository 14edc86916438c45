//! Saving and restoring 1 GB in 30,000 files, beside the archive that `actions/cache` makes.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::measure::{Sample, compare, once};
use crate::repro;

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
    let scratch = tempfile::tempdir().unwrap();
    let work = &scratch.path().join("work");
    write(work, 0..FILES, 0);
    let counter = std::cell::Cell::new(0);
    let next = || counter.replace(counter.get() + 1);
    // Nothing is deleted before the end, since that would slow the next contender. None waits for another's writes.
    let set_aside =
        |path: &str| fs::rename(scratch.path().join(path), scratch.path().join(next().to_string())).ok();
    let time = |command: &mut Command, expected: &str| -> Sample {
        rustix::fs::sync();
        once(command.current_dir(work).env("REPRO_HOME", scratch.path().join("store")), 0, expected)
    };
    let tar = |arguments: &str| time(Command::new("tar").args(arguments.split(' ')), "");
    let ours =
        |arguments: &str, expected| time(&mut repro(work, &format!("cache {arguments} out")), expected);

    println!("First save\n");
    let mut first = || {
        set_aside("store");
        ours("save --key first", "30000 hashed")
    };
    compare(5, &mut [("tar and zstd", &mut || tar(PACK)), ("`repro cache save`", &mut first)]);

    println!("A save after 1% of the files changed\n");
    let mut again = || {
        write(work, (0..FILES).step_by(100), next());
        ours(&format!("save --key {}", next()), " 300 hashed")
    };
    compare(5, &mut [("tar and zstd", &mut || tar(PACK)), ("`repro cache save`", &mut again)]);

    println!("First restore\n");
    let afresh = |restore: &dyn Fn() -> Sample| {
        set_aside("work/out");
        let sample = restore();
        assert_eq!(walkdir::WalkDir::new(work.join("out")).min_depth(2).into_iter().count(), FILES);
        sample
    };
    let mut restore = || afresh(&|| ours("restore --key first", "Cache hit"));
    compare(
        5,
        &mut [("tar and zstd", &mut || afresh(&|| tar(UNPACK))), ("`repro cache restore`", &mut restore)],
    );
}
