//! Writes the parts of `/sys` that programs read to learn about their machine. They describe the sandbox.

use std::io;
use std::path::Path;

use fs_err as fs;

use super::mounts::{READ_ONLY, attach, bind, tmpfs};
use crate::devices::{CARD, HARDWARE_ADDRESS};
use crate::{Network, Share, Spec, runtime};

pub const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage";
pub const HUGE_PAGE_SETTINGS: [&str; 2] = ["enabled", "defrag"];
const CORES_ONLINE: &str = "/sys/devices/system/cpu/online";

/// The names and the contents of a folder's files.
type Contents = Vec<(String, String)>;

/// Reads the host's settings for transparent huge pages. Call it before `pivot_root`.
pub fn read_huge_pages() -> Contents {
    let read = |name: &str| std::fs::read_to_string(Path::new(HUGE_PAGES).join(name)).ok();
    let setting = |name: &str| (name.into(), read(name).unwrap_or("always madvise [never]\n".into()));
    let size = read("hpage_pmd_size").map(|size| ("hpage_pmd_size".into(), size));
    HUGE_PAGE_SETTINGS.map(setting).into_iter().chain(size).collect()
}

pub fn fill(spec: &Spec, huge_pages: Contents) -> io::Result<()> {
    let share = &spec.hardware.share;
    let folders =
        [(HUGE_PAGES, huge_pages), ("/sys/fs/cgroup", cgroup(share)), ("/sys/class/net", cards(spec))];
    for (folder, contents) in folders.into_iter().filter(|(_, contents)| !contents.is_empty()) {
        let folder = Path::new(folder);
        // With devices, `/sys` is the host's, and is read-only.
        if !spec.hardware.devices.is_empty() {
            if !folder.exists() {
                continue;
            }
            attach(&tmpfs(&spec.users, &[])?, folder)?;
        }
        for (name, content) in contents {
            write_undated(&folder.join(name), content.as_bytes())?;
        }
    }
    // `nproc` asks for the affinity, but `sysconf` reads this file.
    if let Some(cores) = share.cores.as_ref().filter(|_| Path::new(CORES_ONLINE).exists()) {
        let list = Path::new(runtime::DIRECTORY).join("cores");
        fs::write(&list, cores.iter().map(usize::to_string).collect::<Vec<_>>().join(",") + "\n")?;
        attach(&bind(&list, READ_ONLY)?, CORES_ONLINE.as_ref())?;
    }
    Ok(())
}

/// Writes a file whose mtime is zero, so that a later write shows.
pub fn write_undated(path: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = fs::File::create(path)?;
    io::Write::write_all(&mut file, content)?;
    file.file().set_modified(std::time::UNIX_EPOCH)
}

fn cgroup(share: &Share) -> Contents {
    let memory = share.memory.as_ref().map_or("max".into(), |(bytes, _)| bytes.to_string());
    [("cgroup.controllers", "cpu memory"), ("cpu.max", "max 100000"), ("memory.max", &memory)]
        .map(|(name, value)| (name.into(), format!("{value}\n")))
        .into()
}

fn cards(spec: &Spec) -> Contents {
    let devices = std::fs::read_to_string("/proc/net/dev").unwrap_or_default();
    let address = HARDWARE_ADDRESS.map(|byte| format!("{byte:02x}")).join(":");
    let names = ["address", "mtu", "type", "operstate", "flags", "carrier"];
    let cards = [
        ("lo", ["00:00:00:00:00:00", "65536", "772", "unknown", "0x9", "1"]),
        (CARD, [&address, "1500", "1", "up", "0x1003", "1"]),
    ];
    let is_there = |card: &str| spec.network != Network::Host && devices.contains(&format!("{card}:"));
    let files = |(card, values): (&'static str, [&str; 6])| {
        names
            .iter()
            .zip(values)
            .map(|(name, value)| (format!("{card}/{name}"), format!("{value}\n")))
            .collect::<Contents>()
    };
    cards.into_iter().filter(|(card, _)| is_there(card)).flat_map(files).collect()
}
