//! Lets root write the kernel's settings. One that belongs to the sandbox's namespaces takes effect. For any other, a
//! plain file stands in, so the write is accepted and reaches nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_model::RUNNER_ID;
use rustix::mount::MountAttrFlags;
use walkdir::WalkDir;

use super::mounts::{WRITABLE, attach, bind, bind_at, tmpfs};
use super::sysfs::{HUGE_PAGE_SETTINGS, HUGE_PAGES, write_undated};
use crate::{Network, Spec, runtime};

const SETTINGS: &str = "/proc/sys";
/// These stay the kernel's own, since their values change, or since a write must not pass for a success.
const LIVE: [&str; 6] = [
    "kernel/random",
    "kernel/hostname",
    "kernel/domainname",
    "kernel/ns_last_pid",
    "fs/file-nr",
    "fs/binfmt_misc",
];
/// Reading this file makes every core of the host do work.
const UNREAD: &str = "vm/stat_refresh";
/// Settings that GitHub's runners have, with their values there, and that this kernel may lack or hide.
const USUAL: [(&str, &str); 10] = [
    ("kernel/apparmor_restrict_unprivileged_userns", "0"),
    ("kernel/perf_event_paranoid", "4"),
    ("kernel/unprivileged_userns_clone", "1"),
    ("kernel/yama/ptrace_scope", "1"),
    ("net/core/netdev_max_backlog", "1000"),
    ("net/core/rmem_max", "212992"),
    ("net/core/wmem_max", "212992"),
    ("vm/mmap_rnd_bits", "28"),
    ("vm/nr_hugepages", "0"),
    ("vm/swappiness", "60"),
];

/// These belong to the sandbox's IPC namespace, and so are the only ones beside the network's that root really gets.
const OF_IPC: [&str; 8] = [
    "fs/mqueue",
    "kernel/msgmax",
    "kernel/msgmnb",
    "kernel/msgmni",
    "kernel/sem",
    "kernel/shmall",
    "kernel/shmmax",
    "kernel/shmmni",
];
const NETWORK: &str = "net";
/// The settings of the sandbox's own network are mounted here, and links lead to them. A mount on `net/core` would
/// be out of reach from a nested network, and bubblewrap fails if it cannot reach every mount.
const OWN_NETWORK: &str = "net/.own";
const FOLDERS: [&str; 5] = ["fs", "kernel", NETWORK, "user", "vm"];

/// What is to cover `/proc/sys`. Paths are relative to that folder.
#[derive(Default)]
pub struct Cover {
    stand_ins: Vec<(PathBuf, Vec<u8>)>,
    /// Writable mounts of the settings of the sandbox's own namespaces.
    own: Vec<(OwnedFd, PathBuf)>,
    /// The files and folders that are to link into [`OWN_NETWORK`].
    of_network: Vec<PathBuf>,
}

/// The files that stand in for settings.
pub struct Knobs(Vec<PathBuf>);

fn place(path: impl AsRef<Path>) -> PathBuf {
    Path::new(SETTINGS).join(path)
}

impl Cover {
    /// Call this in a mount namespace that no step can change. `unprotected` is its `/proc/sys`, from before that
    /// was made read-only.
    pub fn read(spec: &Spec, unprotected: &OwnedFd) -> io::Result<Self> {
        let has_own_network = spec.network != Network::Host && spec.users.ids().is_some();
        let mut cover = Self::default();
        if has_own_network {
            cover.own.push((bind_at(unprotected, NETWORK.as_ref(), WRITABLE)?, OWN_NETWORK.into()));
        }
        let mut walks = FOLDERS.map(|folder| WalkDir::new(place(folder)).min_depth(1).into_iter());
        for walk in &mut walks {
            while let Some(entry) = walk.next() {
                let Ok(entry) = entry else { continue };
                let path = entry.path().strip_prefix(SETTINGS).unwrap_or(entry.path()).to_owned();
                let is_folder = entry.file_type().is_dir();
                // The kernel gives a namespace's settings to that namespace's root.
                let is_roots =
                    entry.metadata().is_ok_and(|found| found.uid() == 0 && found.mode() & 0o200 != 0);
                let is_of_network = has_own_network && path.starts_with(NETWORK) && path != *"net/core";
                if is_of_network && (is_folder || is_roots) {
                    cover.of_network.push(path);
                } else if is_roots && OF_IPC.iter().any(|own| path.starts_with(own)) {
                    cover.own.push((bind_at(unprotected, &path, WRITABLE)?, path));
                } else if LIVE.iter().any(|live| path == **live) {
                } else if is_folder {
                    continue;
                } else {
                    let value = if path == *UNREAD { None } else { std::fs::read(entry.path()).ok() };
                    cover.stand_ins.push((path, value.unwrap_or_default()));
                }
                if is_folder {
                    walk.skip_current_dir();
                }
            }
        }
        for (path, value) in USUAL {
            cover.stand_ins.retain(|(known, value)| known != path || !value.is_empty());
            if !cover
                .stand_ins
                .iter()
                .map(|(known, _)| known)
                .chain(&cover.of_network)
                .any(|known| known == path)
            {
                cover.stand_ins.push((path.into(), format!("{value}\n").into()));
            }
        }
        Ok(cover)
    }

    pub fn lay(mut self, spec: &Spec) -> io::Result<Knobs> {
        // The kernel mounts a new `/proc`, as for bubblewrap, only while an uncovered one is in sight. Where the
        // host's user owns the settings, none is, and none may be.
        if fs::metadata("/proc")?.uid() != RUNNER_ID {
            attach(&bind("/proc".as_ref(), WRITABLE)?, &Path::new(runtime::DIRECTORY).join("proc"))?;
        }
        // These mounts keep the locked flags of what they are made from.
        for path in LIVE.into_iter().filter(|path| place(path).exists()) {
            self.own.push((bind(&place(path), MountAttrFlags::empty())?, path.into()));
        }
        for folder in FOLDERS {
            attach(&tmpfs(&spec.users, &[])?, &place(folder))?;
        }
        self.own.iter().try_for_each(|(mount, path)| attach(mount, &place(path)))?;
        self.stand_ins.iter().try_for_each(|(path, value)| write_undated(&place(path), value))?;
        for path in &self.of_network {
            let target = place(OWN_NETWORK).join(path.strip_prefix(NETWORK).unwrap_or(path));
            fs::os::unix::fs::symlink(target, place(path))?;
        }
        Ok(Knobs(self.stand_ins.into_iter().map(|(path, _)| place(path)).collect()))
    }
}

impl Knobs {
    /// Names the stand-ins that have been written to, as `sysctl` would.
    pub fn written(&self) -> Vec<String> {
        let huge_pages = HUGE_PAGE_SETTINGS.map(|name| Path::new(HUGE_PAGES).join(name));
        let is_written = |path: &&PathBuf| std::fs::metadata(path).is_ok_and(|found| found.mtime() != 0);
        let name = |path: &PathBuf| match path.strip_prefix(SETTINGS) {
            Ok(setting) => setting.to_string_lossy().replace('/', "."),
            Err(_) => path.to_string_lossy().into(),
        };
        self.0.iter().chain(&huge_pages).filter(is_written).map(name).collect()
    }
}
