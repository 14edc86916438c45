//! The processes that are running in a sandbox, as its own `/proc` shows them.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::Files;
use crate::files::about;

/// The kernel's usual limit for a command's arguments and variables.
const MAX_BYTES: u64 = 2 << 20;

/// Lists a sandbox's processes. It holds only the sandbox's `/proc`, so it keeps no other mount alive.
/// Once the sandbox has ended, it lists nothing.
pub struct ProcessTable(Files);

pub struct RunningProcess {
    pub id: u32,
    pub parent: u32,
    pub arguments: Vec<String>,
}

impl ProcessTable {
    pub(crate) fn of(root: &Files) -> io::Result<Self> {
        Ok(Self(root.resolve("/proc".as_ref(), OFlags::PATH | OFlags::DIRECTORY)?.into()))
    }

    /// Lists the running processes, without any that ends while it is being read.
    pub fn list(&self) -> Vec<RunningProcess> {
        let describe = |id: u32| {
            let status = self.read(id, "status").ok()?;
            let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
            let arguments = self.read(id, "cmdline").ok()?.split_terminator('\0').map(String::from).collect();
            Some(RunningProcess { id, parent, arguments })
        };
        let entries = self.0.list("".as_ref()).unwrap_or_default();
        entries.iter().filter_map(|(name, _)| describe(name.to_str()?.parse().ok()?)).collect()
    }

    /// Whether every thread sleeps, and none computes or waits for a disk.
    pub fn is_idle(&self) -> bool {
        let is_busy = |id: u32| {
            let threads = self.0.list(format!("{id}/task").as_ref()).unwrap_or_default();
            let mut statuses = threads
                .iter()
                .filter_map(|(thread, _)| self.read(id, &format!("task/{}/status", thread.display())).ok());
            statuses.any(|status| status.contains("\nState:\tR") || status.contains("\nState:\tD"))
        };
        !self.list().iter().any(|process| is_busy(process.id))
    }

    /// Returns the kernel's tables of the sandbox's TCP sockets. Listeners come first in each.
    pub fn tcp_sockets(&self) -> String {
        ["net/tcp", "net/tcp6"].map(|table| self.read(1, table).unwrap_or_default()).join("\n")
    }

    /// Returns the variables that the process started with.
    pub fn variables(&self, id: u32) -> io::Result<Vec<(String, String)>> {
        let text = self.read(id, "environ")?;
        let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
        Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Returns the filesystem as the process sees it, and its working directory there.
    pub fn view(&self, id: u32) -> io::Result<(Files, PathBuf)> {
        let folder = self.0.resolve(id.to_string().as_ref(), OFlags::PATH | OFlags::DIRECTORY)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let path = Path::new("/proc").join(id.to_string());
        // These two are magic links, which `Files` refuses to follow.
        let root =
            rustix::fs::openat(&folder, "root", flags, Mode::empty()).map_err(about(&path.join("root")))?;
        let directory =
            rustix::fs::readlinkat(&folder, "cwd", Vec::new()).map_err(about(&path.join("cwd")))?;
        Ok((root.into(), OsString::from_vec(directory.into_bytes()).into()))
    }

    fn read(&self, id: u32, name: &str) -> io::Result<String> {
        let file =
            self.0.resolve(&Path::new(&id.to_string()).join(name), OFlags::RDONLY | OFlags::NONBLOCK)?;
        let mut bytes = Vec::new();
        File::from(file).take(MAX_BYTES).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}
