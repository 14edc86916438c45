//! The sandbox's `systemd-tmpfiles --create`, with which packages make their folders in `/run`.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_sandbox::{Account, find_group};

use crate::arguments::{Arguments, Known};
use crate::{complain, fault};

const OPTIONS: Known = &["--boot", "--clean", "--create", "--remove"];
/// An earlier folder's file hides a later one's.
const FOLDERS: [&str; 3] = ["/etc/tmpfiles.d", "/run/tmpfiles.d", "/usr/lib/tmpfiles.d"];

pub fn run(words: &[String]) -> io::Result<u8> {
    let arguments = Arguments::parse(words, OPTIONS)?;
    let mut names: Vec<PathBuf> = arguments.operands.iter().map(Into::into).collect();
    if names.is_empty() {
        names.extend(
            FOLDERS
                .iter()
                .flat_map(std::fs::read_dir)
                .flatten()
                .flatten()
                .map(|entry| entry.file_name().into()),
        );
    }
    let mut code = 0;
    for name in names.iter().filter(|_| arguments.has("--create")) {
        let file = FOLDERS.iter().map(|folder| Path::new(folder).join(name)).find(|path| path.exists());
        let file = file.ok_or_else(|| fault(format!("there is no {}", name.display())))?;
        for line in fs::read_to_string(file)?.lines() {
            if let Err(cause) = create(&shlex::split(&line.replace("%t", "/run")).unwrap_or_default()) {
                complain(cause)?;
                code = 1;
            }
        }
    }
    Ok(code)
}

/// Carries out a line that makes a folder, a file or a link. Other lines are about cleaning up, or about booting.
fn create(fields: &[String]) -> io::Result<()> {
    let field = |index: usize| fields.get(index).map(String::as_str).filter(|text| *text != "-");
    let (Some(kind), Some(path)) = (field(0), field(1).map(Path::new)) else { return Ok(()) };
    let is_new = path.symlink_metadata().is_err();
    match kind.trim_end_matches(['+', '-']) {
        "d" | "D" | "v" | "q" | "Q" => fs::create_dir_all(path)?,
        "f" if is_new => fs::write(path, field(6).unwrap_or_default())?,
        "L" if is_new => return field(6).map_or(Ok(()), |target| fs::os::unix::fs::symlink(target, path)),
        "f" | "e" | "z" | "Z" if !is_new => {}
        _ => return Ok(()),
    }
    let numbered = |name: &str| if name.parse::<u32>().is_ok() { format!("#{name}") } else { name.into() };
    let uid = field(3).map(|name| Account::find(&numbered(name))).transpose()?.map(|account| account.uid);
    fs::os::unix::fs::chown(path, uid, field(4).map(|name| find_group(&numbered(name))).transpose()?)?;
    let mode = field(2).and_then(|mode| u32::from_str_radix(mode.trim_start_matches(['~', ':']), 8).ok());
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, PermissionsExt::from_mode(mode)))
}
