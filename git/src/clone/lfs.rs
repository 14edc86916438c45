//! Replaces the pointers of Git LFS by their files, which the user's repository holds.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_core::{Error, Result};
use repro_model::Digest;

use crate::Repository;
use crate::command::{Git, nul_separated};

/// Git LFS never treats a larger file as a pointer.
const MAX_POINTER_BYTES: u64 = 1024;

/// Replaces each pointer in the checkout at `folder`. `repository` is the local one that it was cloned from.
pub fn fill_in(repository: Option<&Repository>, folder: &Path) -> Result<()> {
    let git = |name| Git::isolated(&folder.join(".git"), Some(folder), name);
    let listing = git("ls-files").args(["-z", "--", ":(attr:filter=lfs)"]).bytes()?;
    let storages = repository.map(storages).transpose()?.unwrap_or_default();
    let mut filled = Vec::new();
    for path in listing.split(|byte| *byte == 0).map(|name| Path::new(OsStr::from_bytes(name))) {
        let file = folder.join(path);
        let is_small =
            file.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_POINTER_BYTES);
        if !is_small {
            continue;
        }
        let Some(digest) = pointed_at(&fs::read(&file)?) else { continue };
        let name = digest.hex();
        let mut places = storages
            .iter()
            .map(|storage| storage.join(format!("objects/{}/{}/{name}", &name[..2], &name[2..4])));
        let Some(mut object) = places.find_map(|place| fs::File::open(place).ok()) else {
            return Err(Error::input(match repository {
                Some(_) => {
                    format!("the LFS file {} is not in your repository: run `git lfs fetch`", path.display())
                }
                None => {
                    format!("{} is in Git LFS, which is not supported for another repository", path.display())
                }
            }));
        };
        // With std's own files the kernel does the copying, but their errors name no path.
        io::copy(object.file_mut(), fs::File::create(&file)?.file_mut()).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot copy the LFS file {}: {error}", path.display()))
        })?;
        if Digest::of_reader(fs::File::open(&file)?)?.0 != digest {
            return Err(Error::input(format!(
                "the LFS file {} is damaged: run `git lfs fsck`",
                path.display()
            )));
        }
        filled.push(path);
    }
    // A cell may lack the filter, without which git would take these files for edits.
    git("update-index").args(["--assume-unchanged", "-z", "--stdin"]).input(nul_separated(filled)).run()?;
    Ok(())
}

fn pointed_at(pointer: &[u8]) -> Option<Digest> {
    let text = str::from_utf8(pointer).ok().filter(|text| text.starts_with("version "))?;
    Digest::from_hex(text.lines().find_map(|line| line.strip_prefix("oid sha256:"))?).ok()
}

/// Returns the folders with LFS objects: the repository's own, then those that hold the edited files.
fn storages(repository: &Repository) -> Result<Vec<PathBuf>> {
    let configured = repository.git("config").args(["--path", "--get", "lfs.storage"]).answer()?;
    let own = repository.path_of("objects")?.with_file_name("").join(configured.as_deref().unwrap_or("lfs"));
    let quarantined = repository
        .quarantine
        .iter()
        .flat_map(|quarantine| quarantine.objects_if_made().into_iter().chain(quarantine.borrowed()));
    Ok([own].into_iter().chain(quarantined.map(|objects| objects.join("lfs"))).collect())
}
