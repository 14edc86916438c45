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

/// What is to cover `/proc/sys`. Paths are relative to that folder.
pub struct Cover {
    folders: [&'static str; 4],
    stand_ins: Vec<(PathBuf, Vec<u8>)>,
    /// The settings of the sandbox's own namespaces.
    own: Vec<PathBuf>,
    has_own_network: bool,
}

/// The files that stand in for settings.
pub struct Knobs(Vec<PathBuf>);

impl Cover {
    pub fn read(spec: &Spec) -> Self {
        let has_own_network = spec.network != Network::Host && spec.users.ids().is_some();
        let folders = ["fs", "kernel", "vm", if has_own_network { "net/core" } else { "net" }];
        let mut cover = Self { folders, stand_ins: Vec::new(), own: Vec::new(), has_own_network };
        let relative = |path: &Path| path.strip_prefix(SETTINGS).unwrap_or(path).to_owned();
        for folder in folders {
            let walk = WalkDir::new(Path::new(SETTINGS).join(folder)).into_iter();
            let walk = walk.filter_entry(|entry| !LIVE.iter().any(|live| relative(entry.path()) == **live));
            for entry in walk.flatten().filter(|entry| entry.file_type().is_file()) {
                let path = relative(entry.path());
                // The kernel gives a namespace's settings to that namespace's root.
                if entry.metadata().is_ok_and(|found| found.uid() == 0 && found.mode() & 0o200 != 0) {
                    cover.own.push(path);
                } else {
                    let value = if path == *UNREAD { None } else { std::fs::read(entry.path()).ok() };
                    cover.stand_ins.push((path, value.unwrap_or_default()));
                }
            }
        }
        for (path, value) in USUAL {
            cover.stand_ins.retain(|(known, value)| known != path || !value.is_empty());
            if !cover.stand_ins.iter().map(|(known, _)| known).chain(&cover.own).any(|known| known == path) {
                cover.stand_ins.push((path.into(), format!("{value}\n").into()));
            }
        }
        cover
    }

    /// Makes writable mounts of the sandbox's own settings. `unprotected` is `/proc/sys` in the current mount
    /// namespace, from before it was made read-only.
    pub fn bind_own(&self, unprotected: &OwnedFd) -> io::Result<Vec<(OwnedFd, PathBuf)>> {
        let network = self.has_own_network.then(|| PathBuf::from("net"));
        let paths = network.into_iter().chain(self.own.iter().cloned());
        paths.map(|path| Ok((bind_at(unprotected, &path, WRITABLE)?, path))).collect()
    }

    /// Lays the cover. `own` is the result of [`Self::bind_own`].
    pub fn lay(self, spec: &Spec, own: Vec<(OwnedFd, PathBuf)>) -> io::Result<Knobs> {
        let place = |path: &Path| Path::new(SETTINGS).join(path);
        // The kernel mounts a new `/proc`, as for bubblewrap, only while an uncovered one is in sight. Where the
        // host's user owns the settings, none is, and none may be.
        if fs::metadata("/proc")?.uid() != RUNNER_ID {
            attach(&bind("/proc".as_ref(), WRITABLE)?, &Path::new(runtime::DIRECTORY).join("proc"))?;
        }
        let (network, mut kept): (Vec<_>, Vec<_>) = own.into_iter().partition(|(_, path)| path == "net");
        // These mounts keep the locked flags of what they are made from.
        for path in LIVE.map(PathBuf::from).into_iter().filter(|path| place(path).exists()) {
            kept.push((bind(&place(&path), MountAttrFlags::empty())?, path));
        }
        network.iter().try_for_each(|(mount, path)| attach(mount, &place(path)))?;
        for folder in self.folders {
            attach(&tmpfs(&spec.users, &[])?, &place(folder.as_ref()))?;
        }
        kept.iter().try_for_each(|(mount, path)| attach(mount, &place(path)))?;
        self.stand_ins.iter().try_for_each(|(path, value)| write_undated(&place(path), value))?;
        Ok(Knobs(self.stand_ins.into_iter().map(|(path, _)| place(&path)).collect()))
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
