//! Saving and restoring 1 GB in 30,000 files, beside the archive that `actions/cache` makes.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::measure::{Given, Sample, compare_sizes, once, shell};
use crate::{repro, scale};

pub const FILES: usize = 30_000;
/// The arguments that `actions/cache` gives to `tar`.
const PACK: &str = "--posix -cf ../cache.tzst --use-compress-program zstdmt out";
const UNPACK: &str = "-xf ../cache.tzst --use-compress-program unzstd";

/// Writes the files with these numbers. Sizes run from 1 kB to 1 MB, mostly small, and the content compresses about
/// threefold, as object files do.
pub fn write(folder: &Path, numbers: impl Iterator<Item = usize>, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let words: Vec<[u8; 8]> = (0..4096).map(|_| random.u64(..).to_le_bytes()).collect();
    for number in numbers {
        let bytes = match number % 97 {
            0 => 1_000_000,
            1..10 => 180_000,
            rest => rest * 140,
        };
        let content: Vec<[u8; 8]> = (0..bytes / 8).map(|_| words[random.usize(..words.len())]).collect();
        let parent = folder.join(format!("out/{}", number / 50));
        fs::create_dir_all(&parent)
            .and_then(|()| fs::write(parent.join(number.to_string()), content.as_flattened()))
            .unwrap();
    }
}

/// Deletes the folder with several processes, which is quicker than with one.
fn delete(folder: &Path) {
    let script = r#"find . -mindepth 3 -maxdepth 3 -print0 | xargs -0r -P16 -n4 rm -rf; rm -r "$PWD""#;
    once(&mut shell(folder, script), 0, "");
}

pub fn run() {
    let scratch = tempfile::tempdir().unwrap();
    let files = FILES * scale();
    let work = &scratch.path().join("work");
    let part = |number: usize| work.join(format!("out/{number}"));
    let counter = std::cell::Cell::new(0);
    let next = || counter.replace(counter.get() + 1);
    let write_each = |step| {
        for number in 0..scale() {
            write(&part(number), (0..FILES).step_by(step), next());
        }
    };
    write_each(1);
    // Deleting slows the next contender, so it waits for the end unless room is short.
    let set_aside = |path: &Path| {
        if scale() == 1 {
            fs::rename(path, scratch.path().join(next().to_string())).ok();
        } else if path.exists() {
            delete(path);
        }
    };
    // Each contender syncs first, so that it does not wait for another's writes.
    let tar = |arguments: &str| {
        rustix::fs::sync();
        once(Command::new("tar").args(arguments.split(' ')).current_dir(work), 0, "")
    };
    let stores = |given: Given| scratch.path().join(format!("stores-{}", given.pieces()));
    let ours = |given: Given, arguments: &str, variables: &[(&str, &str)], expected: &str| -> Sample {
        rustix::fs::sync();
        let piece = |number: usize| {
            let folder = if given.pieces() == 1 { work.clone() } else { part(number) };
            fs::create_dir_all(&folder).unwrap();
            let mut command = repro(&folder, &format!("cache {arguments} out"));
            command.env("REPRO_HOME", stores(given).join(number.to_string())).envs(variables.iter().copied());
            once(&mut command, 0, expected)
        };
        (0..given.pieces()).map(piece).sum()
    };

    let first = |given: Given| {
        set_aside(&stores(given));
        ours(given, "save --key first", &[], &format!("{} hashed", files / given.pieces()))
    };
    let title = format!("Save {} GB in {files} files", scale());
    compare_sizes(&title, 5, ("tar and zstd", &mut || tar(PACK)), ("`repro cache save`", &first));

    let again = |given: Given| {
        write_each(100);
        ours(
            given,
            &format!("save --key {}", next()),
            &[],
            &format!(" {} hashed", files / given.pieces() / 100),
        )
    };
    let title = "Save them after 1% changed";
    compare_sizes(title, 5, ("tar and zstd", &mut || tar(PACK)), ("`repro cache save`", &again));

    let afresh = |restore: &dyn Fn() -> Sample| {
        set_aside(&work.join("out"));
        let sample = restore();
        assert_eq!(walkdir::WalkDir::new(work.join("out")).min_depth(4).into_iter().count(), files);
        sample
    };
    let mut peer = || afresh(&|| tar(UNPACK));
    // With no spare made, each restore is a first one.
    let restore =
        |given| afresh(&|| ours(given, "restore --key first", &[("REPRO_NO_BACKGROUND", "1")], "Cache hit"));
    compare_sizes("Restore them", 5, ("tar and zstd", &mut peer), ("`repro cache restore`", &restore));
    let later = |given| afresh(&|| ours(given, "restore --key first", &[], "Cache hit"));
    for given in Given::all() {
        later(*given);
    }
    compare_sizes(
        "Restore them in a later run",
        3,
        ("tar and zstd", &mut peer),
        ("`repro cache restore`", &later),
    );
}
