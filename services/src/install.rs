//! Enables and masks units, by links in `/etc/systemd/system`. A sandbox never boots, but packages start a service
//! only if it is enabled.

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;

use crate::unit::{LOCAL_UNITS, Unit};

/// Returns the links that a unit's `[Install]` section asks for.
fn links(unit: &Unit) -> Vec<PathBuf> {
    let within = |key, suffix: &'static str| {
        unit.words(key).into_iter().map(move |other| format!("{other}.{suffix}/{}", unit.name))
    };
    let all = within("WantedBy", "wants").chain(within("RequiredBy", "requires")).chain(unit.words("Alias"));
    all.map(|link| Path::new(LOCAL_UNITS).join(link)).collect()
}

/// Returns the word that `systemctl is-enabled` prints.
pub fn enablement(unit: &Unit) -> &'static str {
    let links = links(unit);
    if unit.is_masked() {
        "masked"
    } else if unit.path.starts_with("/etc/init.d") || links.iter().any(|link| link.is_symlink()) {
        "enabled"
    } else if links.is_empty() {
        "static"
    } else {
        "disabled"
    }
}

pub fn enable(unit: &Unit) -> io::Result<()> {
    for link in links(unit).iter().filter(|link| link.symlink_metadata().is_err()) {
        fs::create_dir_all(link.with_file_name(""))?;
        fs::os::unix::fs::symlink(&unit.path, link)?;
    }
    Ok(())
}

/// Makes a unit file that lies elsewhere known, and returns the unit's name.
pub fn link(file: &Path) -> io::Result<String> {
    let name = file.file_name().unwrap_or_default();
    let link = Path::new(LOCAL_UNITS).join(name);
    fs::metadata(file)?;
    if link.symlink_metadata().is_err() {
        fs::create_dir_all(LOCAL_UNITS)?;
        fs::os::unix::fs::symlink(file, link)?;
    }
    Ok(name.to_string_lossy().into())
}

pub fn disable(unit: &Unit) -> io::Result<()> {
    links(unit).iter().filter(|link| link.is_symlink()).try_for_each(fs::remove_file)
}

pub fn set_masked(name: &str, is_masked: bool) -> io::Result<()> {
    let link = Path::new(LOCAL_UNITS).join(name);
    match (is_masked, link.read_link().is_ok_and(|target| target == Path::new("/dev/null"))) {
        (true, false) => {
            fs::create_dir_all(LOCAL_UNITS).and_then(|()| fs::os::unix::fs::symlink("/dev/null", link))
        }
        (false, true) => fs::remove_file(link),
        _ => Ok(()),
    }
}
