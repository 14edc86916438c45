//! Keeps what `chown` asks for in an extended attribute, where there is only one id to own files.

use std::os::fd::OwnedFd;

use repro_model::{LINK_OWNER_ATTRIBUTE, OWNER_ATTRIBUTE, parse_remembered_owner};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, XattrFlags};

use super::caller::path_to;
use crate::seccomp::Call;

pub fn remember(call: &Call, file: &OwnedFd, ids: [Option<u32>; 2]) -> rustix::io::Result<()> {
    let ids = without_unchanged(call, ids);
    // Like any change of owner, this copies the file up, and takes away its set-user-id bit and its capabilities.
    rustix::fs::chownat(file, "", None, None, AtFlags::EMPTY_PATH)?;
    match FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode) {
        FileType::RegularFile | FileType::Directory => write(file, OWNER_ATTRIBUTE, ids),
        FileType::Symlink => {
            let folder = std::fs::read_link(path_to(file))
                .and_then(|link| call.files()?.resolve(link.parent().unwrap_or(&link), OFlags::PATH));
            folder.map_or(Ok(()), |folder| write(&folder, LINK_OWNER_ATTRIBUTE, ids))
        }
        // No image holds any other kind.
        _ => Ok(()),
    }
}

/// BusyBox fills in the id that is to stay from `stat`, which shows root whatever is remembered.
fn without_unchanged(call: &Call, [uid, gid]: [Option<u32>; 2]) -> [Option<u32>; 2] {
    let read =
        |name: &str| std::fs::read_to_string(format!("/proc/{}/{name}", call.thread)).unwrap_or_default();
    let words = read("cmdline");
    // Its shell may run the command without `exec`, and then only changes the process's name.
    match read("comm").trim_end() {
        "chgrp" => [None, gid],
        "chown" if !words.contains(':') && !words.contains("--reference") => {
            [uid, gid.filter(|gid| *gid != 0)]
        }
        _ => [uid, gid],
    }
}

fn write(file: &OwnedFd, attribute: &str, [uid, gid]: [Option<u32>; 2]) -> rustix::io::Result<()> {
    let mode = rustix::fs::fstat(file)?.st_mode;
    let path = path_to(file);
    // Its owner may use a file's attributes only as far as it may read and write the file.
    let is_locked = mode & 0o600 != 0o600;
    if is_locked {
        rustix::fs::chmod(&path, Mode::from_raw_mode(mode | 0o600))?;
    }
    let mut value = [0; 32];
    let length = rustix::fs::getxattr(&path, attribute, &mut value).unwrap_or(0);
    let (old_uid, old_gid) = parse_remembered_owner(&value[..length]);
    let [uid, gid] =
        [uid.or(old_uid), gid.or(old_gid)].map(|id| id.map(|id| id.to_string()).unwrap_or_default());
    let written =
        rustix::fs::setxattr(&path, attribute, format!("{uid}:{gid}").as_bytes(), XattrFlags::empty());
    if is_locked {
        rustix::fs::chmod(&path, Mode::from_raw_mode(mode))?;
    }
    written
}
